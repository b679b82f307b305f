"""onnxruntime: the backends for the CPU, CUDA and WebGPU."""
