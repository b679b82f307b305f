"""Between text and tokens: tokenizer, chat template, prompts and stop strings."""
