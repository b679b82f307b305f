"""Test and time every backend that works on this machine's GPU, and write one file to send. Downloads nothing."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from .report import Report
from .schedule import run_all
from .settings import BACKENDS, PAIRS, Settings
from .steps import Runner


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make gpu-report ARGS=", description=__doc__)
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    add("--checkpoint", type=_checkpoint, help="a folder with the target. Default: random weights")
    add("--draft", type=_checkpoint, help="a folder with a draft model or a head for it")
    add("--widen", type=int, choices=(1, 2, 4, 8), default=1, help="give the target this many times its width")
    add("--shape", choices=PAIRS, help="of the random weights. Default: 1b, and less for a small GPU")
    add("--precision", choices=("fp16", "int8", "int4"), default="fp16", help="default: %(default)s")
    add("--backend", choices=BACKENDS, action="append", help="may be repeated. Default: all that work here")
    add("--minutes", type=float, default=10, help="for everything. Default: %(default)s")
    add("--tokens", type=int, default=96, help="of each answer. Default: %(default)s")
    add("--rounds", type=int, default=18, help="prompts to answer in every way. Default: %(default)s")
    add("--suite-filter", default="", metavar="WORDS", help="run only these tests of the suite, as pytest's -k")
    add("--peer-python", default=sys.executable, help="one that has onnxruntime-genai-cuda. Default: this one")
    add("--simulate", action="store_true", help="put the tests' stand-ins in the place of an NVIDIA GPU")
    arguments = parser.parse_args()
    if not arguments.checkpoint and (arguments.draft or arguments.widen > 1):
        parser.error("--draft and --widen need --checkpoint.")
    if arguments.checkpoint and arguments.shape:
        parser.error("--shape is for random weights. Leave it out, or --checkpoint.")
    if not (0 < arguments.minutes <= 1440 and arguments.tokens >= 4 and arguments.rounds >= 1):
        parser.error("Expected --minutes above 0 and at most 1440, --tokens of 4 or more, and --rounds of 1 or more.")
    return arguments


def _checkpoint(text: str) -> Path:
    folder = Path(text).expanduser().absolute()  # the shell leaves a ~ inside ARGS="..." as it is
    if not (folder / "config.json").is_file():
        raise argparse.ArgumentTypeError(f"{text} has no config.json. Name a checkpoint's folder: nothing is fetched.")
    return folder


def write_report(arguments: argparse.Namespace, scratch: Path) -> Report:
    settings = Settings(
        scratch=scratch,
        backends=tuple(dict.fromkeys(arguments.backend or BACKENDS)),
        checkpoint=arguments.checkpoint,
        draft=arguments.draft,
        widen=arguments.widen,
        shape=arguments.shape,
        precision=arguments.precision,
        tokens=arguments.tokens,
        rounds=arguments.rounds,
        suite_filter=arguments.suite_filter,
        peer_python=arguments.peer_python,
        simulate=arguments.simulate,
    )
    report = Report(arguments.output, settings, arguments.minutes)
    with Runner(settings, report) as runner:
        run_all(runner, 60 * arguments.minutes)
    return report


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C: end the steps, and remove their files
    try:
        # Beside the report, since the system's temporary folder may be held in memory.
        with tempfile.TemporaryDirectory(prefix=".gpu-report-", dir=arguments.output.absolute().parent) as scratch:
            report = write_report(arguments, Path(scratch))
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. {arguments.output} has what was found so far.")
    except OSError as error:
        sys.exit(f"Cannot write {arguments.output}: {error.strerror}. Check the disk, or name another place with -o.")
    print(f"Wrote {arguments.output}. Read it, and send it to us if you like.")
    if fault := report.fault():
        sys.exit(fault)


if __name__ == "__main__":
    main()
