"""Graphs that Optimum traces, for the architectures that have no native family."""
