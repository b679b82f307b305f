"""An engine proves itself on each device, once: it is checked and timed in a process of its own."""
