"""One request's decoding: running a model on its KV cache, sampling, and accepting a draft."""
