"""OpenAI's formats: what each route reads, and what it answers."""
