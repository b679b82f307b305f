"""What graphs are made of: the layers that families describe, the `Dialect` protocol, and the ONNX writer."""
