"""`foredraft bench`: speed with and without speculation."""
