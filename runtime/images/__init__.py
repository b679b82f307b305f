"""From the images in a chat to the rows that the target reads."""
