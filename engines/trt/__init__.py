"""TensorRT: compiling a bundle's graphs to engines, and running them."""
