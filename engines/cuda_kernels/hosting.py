"""Registering a `Program`'s operators with onnxruntime, through `engines/kernels/hosted_operators.c`.

onnxruntime calls back on the thread that opens or runs a session. A captured pass is replayed with no such call.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import fields
from functools import cache, partial
from typing import Any

from ...errors import ForedraftError
from ..bundle.cuda_nodes import WORKING_TYPE, Node
from ..kernels import library
from .operator import Buffer
from .program import OPERATORS, Program

_NODES = tuple(OPERATORS)
_ELEMENT_TYPES = {"float32": 1, "int32": 6, "int64": 7, "float16": 10, "bfloat16": 16}  # ONNX's numbers
_current = threading.local()


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("given", c_bool), ("is_constant", c_bool), ("type", c_int), ("rank", c_size_t), ("count", c_size_t)),
        *(("shape", POINTER(c_int64)), ("data", c_void_p)),
    )


class _Signature(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("inputs", c_size_t), ("host_inputs", c_size_t), ("outputs", c_size_t)),
        ("output_types", POINTER(c_int)),
    )


_Create = ctypes.CFUNCTYPE(None, c_size_t, c_void_p, POINTER(_Tensor), POINTER(c_int64))
_Compute = ctypes.CFUNCTYPE(None, c_int64, c_void_p, POINTER(_Tensor), POINTER(c_bool))


class _Host(ctypes.Structure):
    _fields_ = (
        *(("provider", c_char_p), ("count", c_size_t), ("signatures", POINTER(_Signature))),
        *(("create", _Create), ("compute", _Compute), ("domain", c_void_p)),
    )


def register(options: Any, provider: str, working_type: str) -> None:
    """Gives the operators to the session that these `onnxruntime.SessionOptions` are about to open."""
    library.register_hosted(options, ctypes.addressof(_host(provider, working_type)))


@contextmanager
def serving(program: Program) -> Iterator[None]:
    """Routes this thread's callbacks from onnxruntime to `program`, while the body opens or runs a session.

    If a node raised an exception, that is raised in place of onnxruntime's own error.
    """
    _current.program, _current.error = program, None
    try:
        yield
    finally:
        error = _current.error
        _current.program = _current.error = None
        if error:
            raise error from None


@cache
def _host(provider: str, working_type: str) -> _Host:
    """Returns the C struct with the operators' signatures and callbacks.

    It is cached for the life of the process, since the library keeps its address.
    """
    numbers = _ELEMENT_TYPES | {WORKING_TYPE: _ELEMENT_TYPES[working_type]}
    signatures = (_Signature * len(_NODES))()
    for index, kind in enumerate(_NODES):
        types = (c_int * len(kind.OUTPUTS))(*(numbers[dtype] for dtype in kind.OUTPUTS.values()))
        counts = len(kind.INPUTS) + len(kind.HOST_INPUTS), len(kind.HOST_INPUTS), len(types)
        signatures[index] = _Signature(kind.__name__.encode(), *counts, types)
    callbacks = _Create(partial(_guarded, _create)), _Compute(partial(_guarded, _compute))
    return _Host(provider.encode(), len(_NODES), signatures, *callbacks)


def _guarded(work: Callable[..., int], *arguments: Any) -> None:
    """Runs `work` as a callback from C, and stores its result through the last argument, a pointer.

    No exception can pass through C, not even Ctrl-C, so any is kept for `serving` to raise.
    """
    try:
        arguments[-1][0] = work(*arguments[:-1])
    except BaseException as error:
        _current.error = error


def _create(index: int, info: int, host_inputs: Any) -> int:
    kind = _NODES[index]
    attributes = {field.name: _attribute(info, field.name, field.type) for field in fields(kind)}
    number: int = _current.program.add(kind(**attributes), _buffers(kind.HOST_INPUTS, host_inputs))
    return number


def _compute(number: int, context: int, inputs: Any) -> bool:
    node: Node = _current.program.operators[number].node
    outputs = list(node.OUTPUTS)

    def make_output(name: str, shape: tuple[int, ...]) -> int:
        address = c_void_p()
        place = c_void_p(context), c_size_t(outputs.index(name)), c_size_t(len(shape))
        if not _function("foredraft_make_output")(*place, (c_int64 * len(shape))(*shape), ctypes.byref(address)):
            raise ForedraftError("The GPU has no memory left for a pass. Free some, or lower `max_batch` or `context`.")
        return address.value or 0

    _current.program.run(number, _buffers(node.INPUTS, inputs), make_output)
    return True


def _buffers(names: Sequence[str], tensors: Any) -> dict[str, Buffer]:
    named = zip(names, tensors[: len(names)], strict=True)
    return {name: Buffer(each.data or 0, tuple(each.shape[: each.rank])) for name, each in named if each.given}


def _attribute(info: int, name: str, kind: object) -> Any:
    value: Any = c_int64() if kind is int else ctypes.c_float() if kind is float else ctypes.create_string_buffer(32)
    letter = ctypes.c_char(b"i" if kind is int else b"f" if kind is float else b"s")
    size = c_size_t(ctypes.sizeof(value))
    if not _function("foredraft_read_attribute")(c_void_p(info), name.encode(), letter, ctypes.byref(value), size):
        raise ForedraftError(f"A node of the graph lacks its attribute `{name}`. Export the bundle again.")
    return value.value.decode() if kind is str else value.value


@cache
def _function(name: str) -> Any:
    function = library.loaded()[name]
    function.restype = c_bool
    return function
