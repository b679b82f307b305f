"""Draws a chart of each task's speed-up, as SVG, from the output of `foredraft bench --json` on standard input."""

import sys

import msgspec

from foredraft.console.page.charts import speedup_chart
from foredraft.runtime.diagnostics.bench.run import Measurement

if __name__ == "__main__":
    print(speedup_chart(msgspec.json.decode(sys.stdin.buffer.read(), type=Measurement)))
