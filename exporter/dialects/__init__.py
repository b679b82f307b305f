"""Each backend's choice of ONNX operators for the same layers."""
