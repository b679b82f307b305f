"""PyInstaller runs this for an application that imports Foredraft, and reads the names that it sets."""

from PyInstaller.utils.hooks import collect_all, collect_data_files, collect_dynamic_libs, copy_metadata, is_package

# GPU packages that are imported by name, or that load their own modules and libraries so. Each comes whole, if it is
# installed. A frozen application finds NVIDIA's libraries where they were in `site-packages`.
_GPU_PACKAGES = (
    *("cuda.bindings", "cuda.pathfinder", "onnxruntime_ep_webgpu"),
    *("tensorrt", "tensorrt_bindings", "tensorrt_libs"),
    *("tensorrt_rtx", "tensorrt_rtx_bindings", "tensorrt_rtx_libs"),
)

# The CPU's kernels, which ctypes and onnxruntime load by their path.
binaries = collect_dynamic_libs("foredraft.engines.kernels", search_patterns=["*.so", "*.dylib", "*.dll"])

datas = [
    *collect_data_files("foredraft.engines.cuda_kernels", includes=["*.cu", "*.h"]),  # compiled on the device
    *collect_data_files("foredraft.runtime.diagnostics", includes=["*.jsonl"]),
    *collect_data_files("foredraft.console.page", includes=["templates/*"]),
]

if is_package("llguidance"):
    datas += copy_metadata("llguidance")  # it reads its own version as it is imported

hiddenimports: list[str] = []

for package in _GPU_PACKAGES:
    if is_package(package):
        found_datas, found_binaries, found_modules = collect_all(package, include_py_files=False)
        datas += found_datas
        binaries += found_binaries
        hiddenimports += found_modules

# Only exporting, distilling and replicas need these. An application that imports one itself still gets it.
excludedimports = [
    *("huggingface_hub", "ml_dtypes", "onnx", "safetensors", "threadpoolctl", "yaml"),
    *("optimum", "ray", "torch", "transformers"),
]
