"""Between text and tokens: tokenizer, chat template, prompts, stop strings and JSON grammars."""
