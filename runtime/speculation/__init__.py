"""What to draft at each step: the draft tree, the probability that its tokens are accepted, and what it costs."""
