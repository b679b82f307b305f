"""The graphs for onnxruntime's CPU provider, and their variants on `engines/kernels`."""
