"""What to draft at each step: the draft tree, the chance that its tokens are accepted, and what it costs."""
