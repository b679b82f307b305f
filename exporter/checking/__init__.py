"""Checking an exported target against its reference values, before its bundle is put in place."""
