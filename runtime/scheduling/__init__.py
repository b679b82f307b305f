"""Running requests together: the queue, continuous batching, prefix reuse, and the decoding step."""
