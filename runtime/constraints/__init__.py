"""Holding the output to a schema, a pattern, a list of choices or a tool call."""
