"""The `cuda` graph's paged variant, on the operators of `engines/cuda_kernels`."""
