"""`foredraft.Product`: the layout of a matrix on the GPU, and how a product is cut into blocks.

Only `_shares` decides the order of sums. Everything else follows the GPU's size, and changes no bit.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from ..bundle import cuda_nodes
from .compiler import Kernel
from .operator import Inputs, Launch, Operator, Shapes, blocks_for, pages_each

JOB_ROWS = 16  # the most rows of one expert that a block takes

_ENDINGS = ("narrow", "wide", "silu_gate", "gelu_gate", "residual", "to_heads")  # as in product.h
_TILE = 16  # outputs in a tile
_GROUP = 64  # inputs in a group
_SUMS_BYTES = 512  # the sums of one tile for eight rows
_RESERVED_BYTES = 2048  # of shared memory, in each block: the driver's, and what a kernel declares itself

_MOST_SHARES = 16
_WIDEST_NARROW = 32  # the most rows that a dense product gives to the narrow kernel
_MOST_TILES = 5  # of a narrow block: what a thread has registers for
_LEAST_STAGES = 3  # of a tiled block: one being read, one whole, and one being filled


class _Narrowing(NamedTuple):
    """The shape of a thread block of product_narrow.cu, the kernel for a few rows."""

    parts: int  # how many sets of eight rows it takes
    ahead: int  # groups of x that a warp holds
    per_processor: int  # blocks on each processor that share the tiles, if they can hold them
    # Blocks that must fit a processor's shared memory: `per_processor` + 1, so the next kernel's can start beside them.
    room_for: int


_EIGHT_ROWS = _Narrowing(parts=1, ahead=3, per_processor=2, room_for=3)
_SIXTEEN_ROWS = _Narrowing(parts=JOB_ROWS // 8, ahead=1, per_processor=1, room_for=2)


class _Tiling(NamedTuple):
    """The shape of a thread block of product_tiled.cu, the kernel for many rows."""

    output_warps: int
    row_warps: int
    warp_tiles: int
    parts: int
    resident: int
    most_stages: int

    @property
    def tiles(self) -> int:
        return self.warp_tiles * self.output_warps

    @property
    def rows(self) -> int:
        return 8 * self.parts * self.row_warps


_TILINGS = (_Tiling(4, 1, 2, 8, 2, 4), _Tiling(4, 1, 1, 4, 3, 8), _Tiling(2, 2, 1, 2, 4, 8))  # the largest first


class Product(Operator[cuda_nodes.Product]):
    @property
    def kernels(self) -> list[Kernel]:
        if self.node.experts:
            return [self._repack, self._narrow(_SIXTEEN_ROWS)]
        return [self._repack, self._narrow(_EIGHT_ROWS), self._narrow(_SIXTEEN_ROWS), *map(self._tiled, _TILINGS)]

    @property
    def memory_bytes(self) -> int:
        return max(self.node.experts, 1) * self._tiles * self._groups * self._record_bytes

    @property
    def staging_bytes(self) -> int:
        return sum(self._stored_bytes.values())

    def prepare(self, stage: Callable[[int, int], int], launch: Callable[[Launch], None]) -> None:
        node = self.node
        experts = max(node.experts, 1)
        staged = {name: stage(self.host_inputs[name].address, size) for name, size in self._stored_bytes.items()}
        stride, strided = self._pairing
        for expert in range(experts):
            own = {name: address + expert * self._stored_bytes[name] // experts for name, address in staged.items()}
            own |= {"records": self.memory + expert * self.memory_bytes // experts}
            launch(Launch(self._repack, (self._tiles, self._groups), own | {"stride": stride, "strided": strided}))

    def plan(self, given: Inputs) -> tuple[Shapes, Launch]:
        node = self.node
        leading = given["picked"].shape if "picked" in given else given["x"].shape[:-1]
        rows = given["picked"].shape[0] if "picked" in given else given["x"].rows * node.repeats
        if node.experts:
            leading = (rows,)
        width = {"to_heads": node.heads * node.head_size}.get(node.ending, node.output_width // (1 + self._is_gated))
        shapes = {"narrow": (*leading, width), "wide": (*leading, width), "squares": (*leading, self._tiles)}
        arguments = {"records": self.memory, "rows": rows} | pages_each(given)

        if rows > _WIDEST_NARROW and not node.experts:
            filling = (each for each in _TILINGS if self._fills_the_gpu(each, rows))
            tiling = next(filling, _TILINGS[-1])
            return shapes, Launch(self._tiled(tiling), self._tiled_blocks(tiling, rows), arguments)
        block = _EIGHT_ROWS if rows <= 8 and not node.experts else _SIXTEEN_ROWS
        row_blocks = given["jobs"].shape[0] if node.experts else blocks_for(rows, 8 * block.parts)
        blocks = row_blocks, blocks_for(self._tiles, self._narrow_tiles(block))
        return shapes, Launch(self._narrow(block), blocks, arguments)

    def _fills_the_gpu(self, tiling: _Tiling, rows: int) -> bool:
        across, down = self._tiled_blocks(tiling, rows)
        return across * down >= 0.9 * self.target.chip.processors

    def _tiled_blocks(self, tiling: _Tiling, rows: int) -> tuple[int, int]:
        return blocks_for(rows, tiling.rows), blocks_for(self._tiles, tiling.tiles)

    def _tiled(self, tiling: _Tiling) -> Kernel:
        stage_bytes = tiling.tiles * self._record_bytes + tiling.rows * _GROUP * 2
        stages = max(min(self._room(tiling.resident) // stage_bytes, tiling.most_stages), _LEAST_STAGES)
        shared_bytes = max(stages * stage_bytes, tiling.rows * (tiling.tiles * _TILE + 4) * 4)
        warps = {"OUTPUT_WARPS": tiling.output_warps, "ROW_WARPS": tiling.row_warps}
        own = {"TILES": tiling.warp_tiles, "PARTS": tiling.parts, "STAGES": stages, "RESIDENT": tiling.resident} | warps
        threads = 32 * tiling.output_warps * tiling.row_warps
        # Launched early, its blocks would crowd onto whichever processors are idle at the time.
        return self.kernel("product_tiled.cu", threads, shared_bytes, **self._macros, **own)._replace(overlaps=False)

    def _narrow(self, block: _Narrowing) -> Kernel:
        tiles = self._narrow_tiles(block)
        turns = blocks_for(self._groups, self._shares)
        stage_bytes = self._shares * tiles * self._record_bytes
        stages = max(min(self._room(block.room_for) // stage_bytes, turns), 1)
        shared_bytes = max(stages * stage_bytes, self._shares * tiles * block.parts * _SUMS_BYTES)
        own = {"TILES": tiles, "PARTS": block.parts, "STAGES": stages, "AHEAD": min(block.ahead, turns), "RESIDENT": 2}
        return self.kernel("product_narrow.cu", 32 * self._shares, shared_bytes, **self._macros, **own)

    def _narrow_tiles(self, block: _Narrowing) -> int:
        """Returns the tiles for each narrow block: the fewest with which all blocks run at once, as far as they fit.

        More tiles read x less often, but leave processors idle.
        """
        tile_bytes = self._shares * max(self._record_bytes, block.parts * _SUMS_BYTES)
        most = max(min(self._room(block.room_for) // tile_bytes, self._shares // block.parts, _MOST_TILES), 1)
        at_once = block.per_processor * self.target.chip.processors
        return min(blocks_for(self._tiles * (4 if self.node.experts else 1), at_once), most)

    def _room(self, blocks: int) -> int:
        """Returns the bytes of shared memory that each block may use, if `blocks` of them share a processor."""
        return self.target.chip.shared_bytes // blocks - _RESERVED_BYTES

    @cached_property
    def _repack(self) -> Kernel:
        is_transposed = self.node.bits == 16 and not self.node.experts
        return Kernel.of("repack.cu", 32, IS_TRANSPOSED=is_transposed, **self._format)._replace(overlaps=False)

    @cached_property
    def _macros(self) -> dict[str, int]:
        node = self.node
        stride, strided = self._pairing
        matrix = {"INPUTS": node.input_width, "OUTPUTS": node.output_width, "STRIDE": stride, "STRIDED": strided}
        work = {"ENDING": _ENDINGS.index(node.ending), "HAS_BIAS": node.has_bias, "IS_NORMED": node.is_normed}
        experts = {"HAS_EXPERTS": node.experts > 0, "REPEATS": node.repeats}
        heads = {"HEADS": node.heads, "KV_HEADS": node.kv_heads, "HEAD_SIZE": node.head_size or 2}
        return self._format | matrix | work | experts | heads | {"SHARES": self._shares}

    @property
    def _format(self) -> dict[str, int]:
        return {"BITS": self.node.bits, "BLOCK": self.node.block, "HAS_ZEROS": "zeros" in self.host_inputs}

    @property
    def _pairing(self) -> tuple[int, int]:
        """Which outputs one thread finishes as a pair: the `stride` and `strided` of weights.h."""
        node = self.node
        if node.ending == "to_heads":
            return node.head_size // 2, (node.heads + node.kv_heads) * node.head_size // 2
        return (node.output_width // 2, node.output_width // 2) if self._is_gated and not node.experts else (1, 0)

    @property
    def _stored_bytes(self) -> dict[str, int]:
        """The bytes of each host input, as the weights file stores it."""
        node = self.node
        outputs = max(node.experts, 1) * node.output_width
        blocks = node.stored_inputs // node.block
        each = {"values": node.stored_inputs * node.bits // 8, "scales": 2 * blocks}
        each["zeros"] = blocks_for(blocks * node.bits, 8)
        return {name: outputs * each[name] for name in self.host_inputs}

    @property
    def _is_gated(self) -> bool:
        return self.node.ending.endswith("_gate")

    @property
    def _shares(self) -> int:
        return max(min(self._groups, _MOST_SHARES), 4)

    @property
    def _tiles(self) -> int:
        return blocks_for(self.node.output_width, _TILE)

    @property
    def _groups(self) -> int:
        return blocks_for(self.node.input_width, _GROUP)

    @cached_property
    def _record_bytes(self) -> int:
        node = self.node
        scales = 0 if node.bits == 16 else 2 * _TILE * _GROUP // node.block * (1 + ("zeros" in self.host_inputs))
        return _TILE * _GROUP * node.bits // 8 + scales
