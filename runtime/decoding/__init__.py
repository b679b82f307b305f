"""One request's decoding: running a model on its KV cache, and accepting a draft."""
