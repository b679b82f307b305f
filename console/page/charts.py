"""The geometry of the report's charts. Each is an SVG document, which stands alone or inside the page."""

import math

from markupsafe import Markup

from ...runtime.diagnostics.bench.run import Measurement
from .rendering import render

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#8a6d00", "#555555")  # told apart with any colour vision
_WIDTH = 640
_LEFT = 120
_RIGHT = 590
_BAR = 18
_GAP = 12
_LINE = 20


def speedup_chart(found: Measurement) -> Markup:
    """Returns an SVG chart of speed-ups: a bar for each task and setting, with the range of its answers."""
    settings = found.settings[1:] or found.settings
    ticks = _ticks(max(1.0, *(spread.high for each in settings for spread in each.by_task.values())))

    def x(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / ticks[-1], 1)

    top = y = _LINE * len(settings) + 2 * _GAP
    labels = []
    bars = []
    for task in found.settings[0].by_task:
        labels.append((task if len(task) <= 16 else f"{task[:15]}…", y + _BAR * len(settings) / 2))
        for index, each in enumerate(settings):
            if spread := each.by_task.get(task):
                ends = x(spread.value), x(spread.low), x(spread.high)
                bars.append((y + _BAR * index, *ends, f"{spread.value:.2f}x", _colour(index)))
        y += _BAR * len(settings) + _GAP
    return render(
        "speedup.svg.jinja",
        title="Decoding speed against plain decoding, by task",
        width=_WIDTH,
        height=y + 44,
        left=_LEFT,
        top=top,
        bottom=y,
        legend=[(each.name + ("" if each.lossless else " (lossy)"), _colour(n)) for n, each in enumerate(settings)],
        ticks=[(x(tick), f"{tick:g}x") for tick in ticks],
        plain=x(1),
        labels=labels,
        bars=bars,
    )


def cost_chart(found: Measurement) -> Markup:
    """Returns an SVG chart of a pass's milliseconds by its rows, with a line for each model."""
    curves = found.pass_seconds
    ticks = _ticks(1e3 * max(seconds for curve in curves.values() for seconds in curve.values()))
    left = 60
    top = _LINE * len(curves) + 2 * _GAP
    bottom = 270
    widest = max(curves["target"])

    def x(rows: int) -> float:
        return round(left + (_RIGHT + 30 - left) * rows / widest, 1)

    def y(milliseconds: float) -> float:
        return round(bottom - (bottom - top) * milliseconds / ticks[-1], 1)

    return render(
        "costs.svg.jinja",
        title="Milliseconds for one pass, by the tokens that it scores",
        width=_WIDTH,
        height=bottom + 44,
        left=left,
        right=x(widest),
        bottom=bottom,
        legend=[(role, _colour(index)) for index, role in enumerate(curves)],
        rows=[(x(rows), rows) for rows in curves["target"]],
        ticks=[(y(tick), f"{tick:g} ms") for tick in ticks],
        lines=[
            ([(x(rows), y(1e3 * seconds)) for rows, seconds in curve.items()], _colour(index))
            for index, curve in enumerate(curves.values())
        ],
    )


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _ticks(highest: float) -> list[float]:
    """Returns an axis's ticks, from 0 to at least `highest` in at most six round steps."""
    unit = 10.0 ** math.floor(math.log10(highest / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 6 * unit * factor >= highest)
    return [round(step * count, 12) for count in range(math.ceil(highest / step) + 1)]
