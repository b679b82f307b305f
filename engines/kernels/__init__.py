"""Operators in C for onnxruntime's CPU provider, made for passes of a few rows."""
