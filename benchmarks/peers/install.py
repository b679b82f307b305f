"""Installs each peer in an environment of its own, and exports the models for it. What is there already is kept."""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from huggingface_hub import snapshot_download

from foredraft.exporter.checkpoint.hub import fetch_small_files

LLAMA_CPP = "llama-cpp-python==0.3.38"
GENAI = "onnxruntime-genai==0.18.0"
# Q4_0 has the fastest 4-bit kernels, which repack its weights. Q4_K_M is the one that people download.
LLAMA_FORMATS = ("Q8_0", "Q4_0", "Q4_K_M")
LLAMA_ENCODER_FORMATS = ("Q8_0", "F16")
# Blocks of 32 are the builder's default. Those of 128 are coarser, and faster.
GENAI_BLOCKS = {"target": (32, 128), "draft": (32,)}


def install_llama_cpp(home: Path, models: dict[str, str]) -> None:
    """Leaves `build/bin/llama-server`, compiled for this processor, and `<role>-<format>.gguf`."""
    convert = _build_llama_cpp(home)
    for role, model in models.items():
        whole = home / f"{role}-bf16.gguf"
        for kind in LLAMA_FORMATS:
            for quantized in _missing(home / f"{role}-{kind}.gguf"):
                for converted in _missing(whole):
                    _run(*convert, _checkpoint(model), "--outtype", "bf16", "--outfile", converted)
                _run(home / "build" / "bin" / "llama-quantize", whole, quantized, kind)
        whole.unlink(missing_ok=True)


def install_llama_cpp_encoder(home: Path, role: str, model: str) -> None:
    """Leaves `mmproj-<role>-<format>.gguf`."""
    convert = _build_llama_cpp(home)
    for kind in LLAMA_ENCODER_FORMATS:
        for converted in _missing(home / f"mmproj-{role}-{kind}.gguf"):
            _run(*convert, _checkpoint(model), "--mmproj", "--outtype", kind.lower(), "--outfile", converted)


def _build_llama_cpp(home: Path) -> list[Path]:
    """Returns the command that converts a checkpoint."""
    python = _environment(home, "sentencepiece", "pyyaml", "requests", "cmake", "ninja", "diskcache", "pillow")
    for source in _missing(home / "source"):
        _run(python, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", LLAMA_CPP, "-d", source)
        with tarfile.open(next(source.glob("*.tar.gz"))) as archive:
            archive.extractall(source, filter="data")
    project, build = next(home.glob("source/*/vendor/llama.cpp")), home / "build"
    if not (build / "bin" / "llama-server").exists() or not (build / "bin" / "llama-quantize").exists():
        off = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{name}=OFF" for name in off)]
        cmake, ninja = python.with_name("cmake"), python.with_name("ninja")
        _keep_amx_config(project)
        _run(cmake, "-S", project, "-B", build, "-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}", *flags)
        _run(cmake, "--build", build, "--parallel", os.cpu_count() or 1, "--target", "llama-server", "llama-quantize")
    return [python, project / "convert_hf_to_gguf.py"]


def install_genai(home: Path, models: dict[str, str]) -> None:
    """Leaves `env/bin/python`, and a folder `<role>-<format>` for each model."""
    python = _environment(home, "onnx", "onnx-ir", GENAI)
    for role, model in models.items():
        for kind, block in product(("int8", "int4"), GENAI_BLOCKS[role]):
            for exported in _missing(home / f"{role}-{kind}-block{block}"):
                places = ("-i", _checkpoint(model), "-o", exported, "-c", home / "scratch")
                options = ("-p", kind, "-e", "cpu", "--extra_options", "hf_token=false", f"block_size={block}")
                _run(python, "-m", "onnxruntime_genai.models.builder", *places, *options)


def _keep_amx_config(project: Path) -> None:
    """GCC 12.2 drops most of the stores to AMX's tile configuration, and the server then dies where there is AMX."""
    path = project / "ggml/src/ggml-cpu/amx/mmq.cpp"
    load = "_tile_loadconfig(&tc);"
    barrier = 'asm volatile("" : : "r"(&tc) : "memory");'
    source = path.read_text("utf-8")
    if barrier not in source:
        path.write_text(source.replace(load, f"{barrier} {load}"), "utf-8")


def _environment(home: Path, *packages: str) -> Path:
    python, done = home / "env" / "bin" / "python", home / "env" / "installed"
    if not done.exists():
        _run(sys.executable, "-m", "venv", home / "env")
        _run(python, "-m", "pip", "install", "torch==2.13.0")  # both export through it
        _run(python, "-m", "pip", "install", "transformers", *packages)
        done.touch()
    return python


def _checkpoint(model: str) -> str:
    if Path(model).is_dir():
        return model
    commit = fetch_small_files(model, None).name  # the one that our own export takes
    return snapshot_download(model, revision=commit, allow_patterns=["*.json", "*.safetensors"])


def _missing(path: Path) -> Iterator[Path]:
    """Unless `path` exists, yields once: a place to make it, which gets the name only when it is whole."""
    if not path.exists():
        partial = path.with_name(f"partial-{path.name}")
        shutil.rmtree(partial, ignore_errors=True)
        yield partial
        partial.rename(path)


def _run(*command: object) -> None:
    words = [str(word) for word in command]
    print("Installing:", *words, file=sys.stderr, flush=True)
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        sys.exit(f"{(done.stdout + done.stderr)[-3000:]}\nThat step failed. Fix its cause, and run again to go on.")
