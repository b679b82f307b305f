"""`foredraft distill`: training a drafter on a target's own answers. All but `settings` needs torch."""
