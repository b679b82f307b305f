"""The web page that `bench --report` writes."""
