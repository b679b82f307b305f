"""Running a bundle's image encoder."""
