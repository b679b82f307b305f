"""The runtime for NVIDIA's GPUs, under which TensorRT's engines and the `cuda` backend's both run."""
