"""What TensorRT's engines keep in the GPU's memory between passes."""
