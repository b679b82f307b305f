"""The rules by which model families resize an image, and cut it into the views that their encoder takes.

Each rounds as transformers' processor does, since a pixel more can change the number of tokens.
"""

import math
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

Size = tuple[int, int]  # width and height

_Count = Annotated[int, msgspec.Meta(ge=1)]
_LONGEST_TILED = 4096  # pixels


class Layout(NamedTuple):
    """How one image is resized, and cut into views.

    It is resized to each of `steps` in turn. The result is its only view, unless it is cut into tiles.
    """

    steps: tuple[Size, ...]
    # a tile's side, or 0 for none. The views are the tiles row by row, and then the whole image at that size
    tile: int = 0

    @property
    def tile_grid(self) -> Size:
        width, height = self.steps[-1]
        return (width // self.tile, height // self.tile) if self.tile else (0, 0)

    @property
    def views(self) -> list[Size]:
        return [(self.tile, self.tile)] * (math.prod(self.tile_grid) + 1) if self.tile else [self.steps[-1]]


class _Sizing(msgspec.Struct, frozen=True, tag_field="kind"):
    cell: _Count  # the side of the square of pixels that becomes one token


class Square(_Sizing, frozen=True, tag="square"):
    """Every image is stretched to the same square."""

    side: _Count

    @property
    def most_view_tokens(self) -> int:
        return (self.side // self.cell) ** 2

    def within(self, tokens: int) -> "Square":
        """Returns this rule, limited to `tokens` tokens an image or else as few as it can. A square is fixed."""
        return self

    def layout(self, width: int, height: int) -> Layout:
        return Layout(((self.side, self.side),))


class Tiles(Square, frozen=True, tag="tiles"):
    """An image is scaled until its longer side has `longest` pixels, and then stretched to whole tiles."""

    longest: _Count
    splits: bool  # otherwise it is stretched to one tile
    # The text before each tile, with {row} and {column} from 1; after each row of them; and after the last row.
    before_tile: str
    after_row: str
    after_tiles: str

    def within(self, tokens: int) -> "Tiles":
        across = max(math.isqrt(max(tokens // self.most_view_tokens - 1, 0)), 1)
        return replace(self, longest=min(self.longest, across * self.side))

    def layout(self, width: int, height: int) -> Layout:
        ratio = width / height
        size = _with_longer_side(self.longest, width >= height, ratio)
        size = (size[0], size[1] + size[1] % 2) if width >= height else (size[0] + size[0] % 2, size[1])
        size = max(size[0], 1), max(size[1], 1)
        if max(size) > _LONGEST_TILED:
            size = _with_longer_side(_LONGEST_TILED, size[0] >= size[1], size[0] / size[1])
            size = max(size[0], 1), max(size[1], 1)
        tile = self.side, self.side
        if not self.splits:
            return Layout((size, tile))
        across, down = _with_longer_side(self._in_tiles(max(size)), size[0] >= size[1], size[0] / size[1])
        whole = self._in_tiles(across), self._in_tiles(down)
        return Layout((size, whole), 0 if whole == tile else self.side)

    def _in_tiles(self, pixels: int) -> int:
        return max(math.ceil(pixels / self.side), 1) * self.side


class Budget(_Sizing, frozen=True, tag="budget"):
    """An image keeps about its own size, unless that has too few or too many pixels."""

    least_pixels: _Count
    most_pixels: _Count

    @property
    def most_view_tokens(self) -> int:
        return max(self.most_pixels // self.cell**2, 1)

    def within(self, tokens: int) -> "Budget":
        most = min(self.most_pixels, tokens * self.cell**2)
        return replace(self, least_pixels=min(self.least_pixels, most), most_pixels=most)

    def layout(self, width: int, height: int) -> Layout:
        cell = self.cell
        across, down = round(width / cell), round(height / cell)
        if across * down * cell**2 < self.least_pixels:
            growth = math.sqrt(self.least_pixels / (height * width))
            across, down = (math.ceil(side * growth / cell) for side in (width, height))
        if across * down > self.most_view_tokens:
            excess = math.sqrt(height * width / self.most_pixels)
            across, down = (math.floor(side / excess / cell) for side in (width, height))
        return _in_cells(across, down, cell, self.most_view_tokens)


class Fill(_Sizing, frozen=True, tag="fill"):
    """Every image is scaled to nearly the most tokens, and keeps its shape."""

    tokens: _Count
    trained: tuple[_Count, ...]  # the values of `tokens` that the model knows

    @property
    def most_view_tokens(self) -> int:
        return self.tokens

    def within(self, tokens: int) -> "Fill":
        fitting = [count for count in self.trained if count <= tokens]
        return replace(self, tokens=min(self.tokens, max(fitting, default=min(self.trained))))

    def layout(self, width: int, height: int) -> Layout:
        growth = math.sqrt(self.tokens * self.cell**2 / (height * width))
        across, down = (math.floor(growth * side / self.cell) for side in (width, height))
        if not (across and down):
            across, down = width // height, height // width
        return _in_cells(across, down, self.cell, self.tokens)


Sizing = Square | Tiles | Budget | Fill


def _with_longer_side(pixels: int, is_wide: bool, ratio: float) -> Size:
    return (pixels, int(pixels / ratio)) if is_wide else (int(pixels * ratio), pixels)


def _in_cells(across: int, down: int, cell: int, most: int) -> Layout:
    """Returns the layout of `across` by `down` cells, with each side held between 1 and `most`.

    So a thin strip is one cell thick, and is squeezed if that makes it too long.
    """
    return Layout(((min(max(across, 1), most) * cell, min(max(down, 1), most) * cell),))
