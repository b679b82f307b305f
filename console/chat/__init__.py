"""`foredraft chat`."""
