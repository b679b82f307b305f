"""What a sequence can't simply be rolled back in: a recurrent state, or the window of its sliding layers."""
