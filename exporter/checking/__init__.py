"""Holding an exported target to its reference values, before its bundle is put in place."""
