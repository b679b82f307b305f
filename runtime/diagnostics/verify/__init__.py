"""`foredraft verify`: evidence that speculation leaves the output unchanged on this machine."""
