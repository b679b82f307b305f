"""Looking into a bundle: `inspect`, `run --trace`, `bench` and `verify`."""
