"""PyInstaller runs this for an application that imports Foredraft, and reads the names that it sets."""

from pathlib import Path

from PyInstaller.utils.hooks import check_requirement, collect_all, collect_dynamic_libs, copy_metadata, is_package

from foredraft.engines.kernels.compiler import LIBRARY

_PACKAGE = Path(__file__).parents[1]
# GPU packages that are imported by name, or that load their own modules and libraries so. Each comes whole, if it is
# installed.
_GPU_PACKAGES = (
    *("cuda.bindings", "cuda.pathfinder", "onnxruntime_ep_webgpu"),
    *("tensorrt", "tensorrt_bindings", "tensorrt_libs"),
    *("tensorrt_rtx", "tensorrt_rtx_bindings", "tensorrt_rtx_libs"),
)


def _own_files(*patterns: str) -> list[tuple[str, str]]:
    """Each file, and its folder in the application. PyInstaller's helpers get that wrong for an editable install."""
    paths = sorted(path for pattern in patterns for path in _PACKAGE.glob(pattern))
    return [(str(path), str("foredraft" / path.parent.relative_to(_PACKAGE))) for path in paths]


# The CPU's kernels, which ctypes and onnxruntime load by their path.
binaries = _own_files(f"engines/kernels/{LIBRARY}")

datas = _own_files(
    "engines/cuda_kernels/*.cu",  # they are compiled on the device
    "engines/cuda_kernels/*.h",
    "runtime/diagnostics/*.jsonl",
    "console/page/templates/*",
)
if is_package("llguidance"):
    datas += copy_metadata("llguidance")  # it reads its own version as it is imported

if check_requirement("onnxruntime-gpu") and is_package("nvidia"):
    # NVRTC and CUDA's other libraries from the `cuda` extra. The system's loader looks in the application's top folder.
    binaries += collect_dynamic_libs("nvidia", destdir=".", search_patterns=["*.so", "*.so.*", "*.dll"])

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
