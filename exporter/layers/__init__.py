"""What families describe their models in: weights and settings, with no operators. One file for each kind of block."""
