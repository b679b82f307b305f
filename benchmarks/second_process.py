"""The time to load a bundle that another process has open, and the memory that is then its own. Linux only."""

import argparse
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

_CHILD = """
import sys, time
started = time.perf_counter()
from foredraft import Generator
imported = time.perf_counter()
generator = Generator(sys.argv[1], threads=2)
loaded = time.perf_counter()
generator.generate([{"role": "user", "content": "Why is the sky blue?"}], max_tokens=48)
print(imported - started, loaded - imported, flush=True)
sys.stdin.read()
"""


def start(bundle: Path) -> tuple[subprocess.Popen, list[float]]:
    """Returns it once it has answered, with the seconds of importing and of loading, and its own megabytes."""
    child = subprocess.Popen([sys.executable, "-c", _CHILD, bundle], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    seconds = [float(word) for word in child.stdout.readline().split()]
    private = re.findall(r"Private_\w+:\s*(\d+) kB", Path(f"/proc/{child.pid}/smaps_rollup").read_text())
    return child, [*seconds, sum(map(int, private)) * 1024 / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    bundle = parser.parse_args().bundle
    first, figures = start(bundle)
    later = []
    for _ in range(5):
        second, own = start(bundle)
        second.communicate()
        later.append(own)
    first.communicate()
    for name, (importing, loading, own) in {"first": figures, "second": map(median, zip(*later, strict=True))}.items():
        print(f"The {name} process imports in {importing:.2f} s, loads in {loading:.2f} s, and has {own:.0f} MB alone.")


if __name__ == "__main__":
    main()
