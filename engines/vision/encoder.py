"""An image encoder that takes no memory until the first image."""

from collections.abc import Callable, Mapping
from typing import Protocol

import msgspec
import numpy as np

from ...errors import ForedraftError
from ..backend import Floats
from ..bundle.reader import Bundle
from ..bundle.vision import Pixels
from .reference import MOST_ERROR, relative_error


class Runner(Protocol):
    """A loaded encoder."""

    def run(self, inputs: Mapping[str, Floats]) -> Floats:
        """Encodes one view, given as `Vision.inputs`, and returns its features: [tokens, width]."""

    def close(self) -> None: ...


Load = Callable[[], Runner]  # loads the encoder from files that it holds open, so replacing the bundle does no harm


class Encoder:
    """A bundle's image encoder, which is loaded and checked at first use. Only one thread at a time may use it."""

    def __init__(self, bundle: Bundle, load: Load) -> None:
        assert bundle.manifest.vision
        self._vision = vision = bundle.manifest.vision
        self._source = bundle.manifest.target.source
        self._reference = bundle.read_text(vision.reference) if vision.reference else None
        self._load: Load | None = load
        self._runner: Runner | None = None
        self.error: float | None = None  # its relative error against the reference, once it is loaded

    def encode(self, pixels: Pixels) -> Floats:
        """Returns the features of one view, [tokens, width]. Raises ForedraftError if the encoder overflows."""
        features = self.loaded().run(self._vision.inputs_for(pixels))
        if not np.isfinite(features).all():
            raise ForedraftError(
                f"The image encoder of {self._source} overflowed on this image. Export it again in a precision with "
                "more range (bf16 in place of fp16, else fp32)."
            )
        return features

    def loaded(self) -> Runner:
        """Returns the runner, loading it the first time.

        Raises ForedraftError if it gives the wrong features for the sample picture.
        """
        if self._runner is None:
            assert self._load
            runner = self._load()
            try:
                self._check(runner)
            except BaseException:
                runner.close()
                raise
            self._runner = runner
        return self._runner

    def close(self) -> None:
        runner, self._runner, self._load = self._runner, None, None
        if runner:
            runner.close()

    def _check(self, runner: Runner) -> None:
        if self._reference is None:
            return
        reference = np.array(msgspec.json.decode(self._reference), np.float32)
        self.error = relative_error(runner.run(self._vision.inputs_for(self._vision.sample_pixels)), reference)
        if self.error > MOST_ERROR:
            raise ForedraftError(
                f"The image encoder of {self._source} is wrong here: its features are off by {self.error:.0%}, "
                f"which {self._vision.precision} doesn't explain. Export and build the bundle again. If that changes "
                "nothing, choose a finer `--precision`, or another backend."
            )
