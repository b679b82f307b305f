"""A bundle's image encoder: its entry in the manifest, and its graph's tensors, for exporter and runtime alike."""

from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from .graph_io import Tensor
from .image_sizing import Sizing

ROLE = "vision"

PATCHES = "patches"
PLACES = "places"
FEATURES = "features"
NUM_PATCHES = "N"  # this and the next are symbolic axes
NUM_TOKENS = "T"

SAMPLE_CELLS = (3, 2)  # the size of `Vision.sample_pixels` in cells, across and down

Pixels = NDArray[np.uint8]  # [height, width, 3]
_Count = Annotated[int, msgspec.Meta(ge=1)]
_Token = Annotated[int, msgspec.Meta(ge=0)]


class Framing(msgspec.Struct, frozen=True, omit_defaults=True):
    """How an image appears in a prompt."""

    marker: _Token  # what the chat template writes for an image. The fields below say what replaces this token
    placeholder: _Token  # the token that stands for one row of features
    looked_up: _Token  # the token that a graph is given for such a row
    opening: str = ""  # the text before the placeholders of the whole image
    closing: str = ""
    margin: str = ""  # the text on either side of the marker, which may join the prompt's own in one token


class Vision(msgspec.Struct, frozen=True, omit_defaults=True):
    """The manifest's entry for an image encoder, which turns one view into a row of features for each token."""

    family: str
    parameters: int
    precision: str
    graph: str
    weights: str
    patch: _Count  # a patch's side in pixels. Several patches make a cell
    width: _Count  # of a row of features
    sizing: Sizing
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)]  # Pillow's number for the filter
    framing: Framing
    variants: dict[str, str] = {}  # graphs on the same weights, for WebGPU or for the CPU's kernels
    reference: str | None = None  # the unquantized encoder's features for `sample_pixels`

    @property
    def onnx_files(self) -> list[str]:
        """The files of the encoder's graphs and their weights, which a TensorRT engine takes the place of."""
        return [self.graph, self.weights, *self.variants.values()]

    @property
    def files(self) -> list[str]:
        return [*self.onnx_files, *filter(None, [self.reference])]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The encoder's two inputs, PATCHES and PLACES.

        A patch has its pixels row by row, from 0 to 255. Its place is its row, its column, and the numbers of rows and
        columns.
        """
        patches = Tensor(PATCHES, "float32", (1, NUM_PATCHES, 3 * self.patch**2))
        return patches, Tensor(PLACES, "float32", (1, NUM_PATCHES, 4))

    @property
    def output(self) -> Tensor:
        return Tensor(FEATURES, "float32", (1, NUM_TOKENS, self.width))

    def axes(self, tokens: int) -> dict[str, int]:
        return {NUM_TOKENS: tokens, NUM_PATCHES: tokens * (self.sizing.cell // self.patch) ** 2}

    @property
    def profile(self) -> list[dict[str, int]]:
        """For TensorRT: the axes of the smallest view, of the one to tune for, and of the largest."""
        most = max(self.sizing.most_view_tokens, SAMPLE_CELLS[0] * SAMPLE_CELLS[1])
        return [self.axes(1), self.axes(most), self.axes(most)]

    def inputs_for(self, pixels: Pixels) -> dict[str, NDArray[np.float32]]:
        """Cuts a view's pixels into the encoder's inputs.

        Patches come cell by cell, so that a graph can join those of a cell by a reshape.
        """
        height, width, _ = pixels.shape
        group = self.sizing.cell // self.patch
        rows, columns = height // self.patch, width // self.patch

        def in_cells(array: NDArray[Any], side: int) -> NDArray[np.float32]:
            cut = array.reshape(rows // group, group, side, columns // group, group, side, -1)
            ordered = np.ascontiguousarray(cut.transpose(0, 3, 1, 4, 2, 5, 6), np.float32)
            return ordered.reshape(1, rows * columns, -1)

        places = np.stack(np.broadcast_arrays(np.arange(rows)[:, None], np.arange(columns), rows, columns), axis=-1)
        return {
            PATCHES: in_cells(pixels[: rows * self.patch, : columns * self.patch], self.patch),
            PLACES: in_cells(places, 1),
        }

    @property
    def sample_pixels(self) -> Pixels:
        """A small picture with shading and edges, made by integer arithmetic so that it is the same everywhere."""
        across, down = (count * self.sizing.cell for count in SAMPLE_CELLS)
        y, x = np.mgrid[:down, :across]
        is_in_disc = (2 * x - across) ** 2 + (2 * y - down) ** 2 < down**2 // 2
        channels = 255 * x // across, np.where(is_in_disc, 230, 160 * y // down), 90 + 100 * ((x + 2 * y) // 23 % 2)
        return np.stack(channels, axis=-1).astype(np.uint8)
