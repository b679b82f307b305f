"""The bundles that `run`, `chat` and `serve` have exported by themselves, into the cache folder."""
