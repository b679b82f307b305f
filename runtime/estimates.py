"""What the scheduler learns as it goes: the cost of a pass on this device, and how often drafts are right."""

from collections import defaultdict, deque
from statistics import median_low

_SAMPLES_KEPT = 7
_SAMPLES_TRUSTED = 2  # the first pass of a new shape is often slow
_SAMPLE_LIFETIME = 500  # passes

_CONFIDENCE_BINS = 10
_PRIOR_WEIGHT = 4.0  # in observations
_PRIOR_RATE = 0.7


class CostCurve:
    """Seconds for a target pass of each width.

    Samples are stored relative to a common level, which follows context length and machine load. Widths
    timed at different moments therefore stay comparable.
    """

    def __init__(self) -> None:
        self._level = 1.0
        self._passes = 0
        self._samples: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES_KEPT))
        self._last_seen: dict[int, int] = {}
        self._relative: dict[int, float] = {}  # the trusted widths

    def __contains__(self, width: int) -> bool:
        return width in self._relative

    def __bool__(self) -> bool:
        return bool(self._relative)

    def observe(self, width: int, seconds: float) -> None:
        seconds = max(seconds, 1e-9)
        if width in self._relative:
            surprise = seconds / (self._level * self._relative[width])
            self._level *= min(max(surprise, 0.7), 1.4) ** 0.3
        samples = self._samples[width]
        samples.append(seconds / self._level)
        self._passes += 1
        self._last_seen[width] = self._passes
        if len(samples) >= _SAMPLES_TRUSTED:
            self._relative[width] = median_low(samples)
        # A width that once looked dear is no longer tried, so only forgetting it can correct it.
        for stale in [w for w in self._relative if self._passes - self._last_seen[w] > _SAMPLE_LIFETIME]:
            del self._relative[stale], self._samples[stale]

    def seconds(self, widest: int) -> list[float]:
        """For widths 1 to `widest`. An unknown width is taken to cost no extra, so that it gets tried."""
        relative = self._relative[min(self._relative)]
        curve = []
        for width in range(1, widest + 1):
            relative = self._relative.get(width, relative)
            curve.append(relative * self._level)
        return curve


class _Rate:
    """A recent success rate, pulled towards a prior while there is little to go on."""

    def __init__(self, prior: float, memory: int) -> None:
        self.value = prior
        self._weight = _PRIOR_WEIGHT
        self._memory = memory

    def observe(self, hit: bool) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (hit - self.value) / self._weight


class Acceptance:
    """The chance that a guess is accepted, given that those before it were."""

    def __init__(self) -> None:
        self._overall = _Rate(_PRIOR_RATE, memory=40)
        self._bins = [_Rate((index + 0.5) / _CONFIDENCE_BINS, memory=60) for index in range(_CONFIDENCE_BINS)]

    @property
    def overall(self) -> float:
        """For a guess not yet made."""
        return self._overall.value

    def given(self, confidence: float) -> float:
        return self._bin(confidence).value

    def observe(self, confidence: float, accepted: bool) -> None:
        self._overall.observe(accepted)
        self._bin(confidence).observe(accepted)

    def _bin(self, confidence: float) -> _Rate:
        return self._bins[min(int(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)]
