"""Engines' trials: each engine is checked and timed once on each device, in a process of its own."""
