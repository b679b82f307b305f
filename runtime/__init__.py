"""From a bundle to text: tokenizing, sampling, drafting, acceptance and scheduling."""
