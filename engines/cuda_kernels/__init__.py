"""Foredraft's operators for onnxruntime's CUDA provider: their CUDA source, and the Python that launches it."""
