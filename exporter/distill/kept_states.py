"""The hidden states of the answers, from the fastest place that has room for them."""

from torch import Tensor

from .device import HOST, Device
from .run_state import RunState, Text
from .teacher import Teacher

_GPU_SHARE = 0.6  # of the memory that the teacher leaves free. Training needs the rest
_HOST_SHARE = 0.3


class KeptStates:
    """Keeps each text's hidden states in the GPU's memory, in the host's, or on disk.

    The teacher computes again any that none of those has room for.
    """

    def __init__(self, run_state: RunState, teacher: Teacher, device: Device) -> None:
        self._run_state = run_state
        self._teacher = teacher
        self._place = device.place
        self._in_memory: dict[int, Tensor] = {}
        self._rooms = {}  # in bytes, the fastest first
        for each in [device, HOST] if device.place.type == "cuda" else [HOST]:
            taken = teacher.cache_bytes if each.is_gpu == teacher.is_on_gpu else 0
            self._rooms[each.place] = (_GPU_SHARE if each.is_gpu else _HOST_SHARE) * (each.free_bytes - taken)

    def add(self, text: Text, seq_id: int) -> None:
        """Stores a text and its hidden states, which the teacher's sequence `seq_id` has just finished computing."""
        states = self._teacher.states(seq_id, range(text.first, len(text.tokens) - 1), self._place)
        self._run_state.add(text, states)
        self._remember(text, states)

    def of(self, text: Text) -> Tensor:
        """Returns the text's states on the training device: bfloat16 [slots, taps + 1, width], the final state last."""
        if (states := self._in_memory.get(text.number)) is None:
            if (states := self._run_state.states(text)) is None:
                states = self._teacher.read(text.tokens.tolist(), text.first, self._place)
            self._remember(text, states)
        return states.to(self._place, non_blocking=True)

    def _remember(self, text: Text, states: Tensor) -> None:
        for place, room in self._rooms.items():
            if states.nbytes <= room:
                self._rooms[place] -= states.nbytes
                self._in_memory[text.number] = states.to(place)
                return
