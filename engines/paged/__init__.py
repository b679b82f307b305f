"""The `cpu` and `cuda` backends on Foredraft's kernels: rows that lie end to end, and KV caches in pages."""
