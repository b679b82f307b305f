"""`make test-platforms`: runs Foredraft from its wheels as Windows and as Arm Linux, on this x86-64 Linux machine.

First a real model must write the same tokens there as here. Then the product's own tests run there.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from emulators import EMULATORS, HOME, Emulator
from wheels import CHECKOUT, build_wheels

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUESTION = ["Why is the sky blue?", "--max-tokens", "24", "--logprobs", "0", "--json"]
_EXTRAS = "cpu,export,serve,vision"
_TEST_PACKAGES = ("anthropic", "jsonschema", "openai", "pytest", "pytest-xdist", "scipy", "transformers>=5")
_TESTS = (
    "tests/console/test_cache.py",
    "tests/console/test_cli.py",
    "tests/engines/test_batch_operators.py",
    "tests/engines/test_bundle.py",
    "tests/engines/test_compiler.py",
    "tests/engines/test_kernels.py",
    "tests/engines/test_open_bundle.py",
    "tests/engines/test_shared_weights.py",
    "tests/exporter/test_export.py",
    "tests/runtime/server/test_messages.py",
    "tests/runtime/server/test_server.py",
    "tests/runtime/server/test_swapping.py",
    "tests/runtime/test_closing.py",
    "tests/runtime/test_generator.py",
    "tests/runtime/test_prompt_cache.py",
)


def exported_model() -> Path:
    bundle = HOME / "bundle"
    command = [sys.executable, "-m", "foredraft", "export", _MODEL, "--no-warm", "--force", "-o", str(bundle)]
    subprocess.run(command, check=True)
    return bundle


def writes_the_same(emulator: Emulator, bundle: Path) -> bool:
    """Whether the platform's answer has the tokens of this machine's. It also prints how far their logprobs differ."""
    command = ["-m", "foredraft", "run", bundle.name, *_QUESTION]
    settings = {"cwd": bundle.parent, "stdout": subprocess.PIPE, "check": True}
    here = json.loads(subprocess.run([sys.executable, *command], **settings).stdout)
    there = json.loads(emulator.run(*command, **settings).stdout)
    is_same = here["token_ids"] == there["token_ids"]
    gap = max(abs(a["logprob"] - b["logprob"]) for a, b in zip(here["logprobs"], there["logprobs"], strict=False))
    print(f"{emulator.name}: {'the same' if is_same else 'OTHER'} tokens, and logprobs within {gap:.1g}", flush=True)
    return is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest, in place of its files.")
    parser.add_argument("--only", choices=EMULATORS, action="append", help="one platform; may be repeated")
    parser.add_argument("--short", action="store_true", help="only install the wheel, and compare a real answer")
    args, for_pytest = parser.parse_known_args()
    emulators = [EMULATORS[name]() for name in args.only or EMULATORS]
    for emulator in emulators:
        emulator.set_up()
    wheels = build_wheels([emulator.name for emulator in emulators], HOME / "wheels")
    bundle = exported_model()
    failed = []
    for emulator, wheel in zip(emulators, wheels, strict=True):
        if args.short or not emulator.torch:
            emulator.install(wheel, "cpu")
            has_passed = writes_the_same(emulator, bundle)
        else:
            emulator.install(wheel, _EXTRAS, emulator.torch, *_TEST_PACKAGES)
            options = ["-q", "-m", "not slow", "--numprocesses", "2", "-p", "no:cacheprovider"]
            has_passed = writes_the_same(emulator, bundle)
            has_passed &= not emulator.run("-m", "pytest", *options, *(for_pytest or _TESTS), cwd=CHECKOUT).returncode
        failed += [] if has_passed else [emulator.name]
    sys.exit(f"Failed as {' and '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
