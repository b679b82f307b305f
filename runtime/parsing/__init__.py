"""Finding reasoning and tool calls in what a model writes, as it writes them."""
