"""All that the command line reads and prints. Model text stays text, in a terminal and in a web page."""
