"""From checkpoints to a bundle. Everything here but `cache` and `settings` needs the `export` extra."""
