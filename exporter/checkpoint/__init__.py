"""Reading a checkpoint, from a folder or the Hub: its config, weights and tokenizer files."""
