"""onnxruntime's `print_debug_info` tries these imports, which would bring gigabytes into an application."""

excludedimports = ["tensorflow", "torch"]
