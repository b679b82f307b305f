"""From logits to tokens: the target's choice, and a drafter's candidates for it."""
