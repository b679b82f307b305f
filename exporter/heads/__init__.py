"""Drafters that read the target's hidden states: one file each, and one row in `export.KINDS`."""
