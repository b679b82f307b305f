"""The target on transformers: it answers prompts in batches, and gives its hidden states."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from ..native import NativeModel
from .device import Device
from .teacher_kv_cache import ATTENTION, RoomyCache

_TEMPERATURE = 0.7  # greedy text repeats itself, and teaches less
_CHOICES = 32  # of the likeliest tokens, which are all that is sampled from
_PREFILL_TOKENS = 1024  # a pass


@dataclass(frozen=True)
class Answered:
    tokens: Tensor  # [length]: prompt and answer
    prompt: int  # its length
    states: Tensor  # [length - 1, taps + 1, width], the final state last


class Teacher:
    def __init__(self, target: NativeModel, taps: Sequence[int], device: Device, end_tokens: Collection[int]) -> None:
        """`taps` count layers: 0 is the embedding."""
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(
            target.checkpoint.folder, dtype=device.floats, attn_implementation=ATTENTION
        )
        model.to(device.place).eval().requires_grad_(False)
        self.device = device
        self.shape = target.family.shape
        self.embedding: Tensor = model.get_input_embeddings().weight
        self.head: Tensor = model.get_output_embeddings().weight
        if self.shape.logit_scale != 1:
            self.head = self.head * self.shape.logit_scale
        self._decoder = decoder = model.get_decoder()
        self._types = getattr(decoder.config, "layer_types", None) or ["full_attention"] * self.shape.layers
        self._cache_argument = (
            "cache" if "cache" in inspect.signature(decoder.forward).parameters else "past_key_values"
        )
        self._ends = torch.tensor([*end_tokens], dtype=torch.long, device=device.place)
        self._tapped: dict[int, Tensor] = dict.fromkeys(taps, torch.empty(0))
        layers = next(child for child in decoder.children() if isinstance(child, torch.nn.ModuleList))
        for tap in taps:
            if tap < len(layers):
                layers[tap].register_forward_pre_hook(partial(self._note, tap))
            else:
                layers[-1].register_forward_hook(partial(self._note, tap))

    @property
    def token_bytes(self) -> int:
        """The memory that one token takes while it is answered."""
        shape = self.shape
        values = 2 * shape.cached_layers * shape.kv_heads * shape.head_size + 2 * (len(self._tapped) + 1) * shape.width
        return values * int(self.device.floats.itemsize)

    def read(self, tokens: Tensor) -> Tensor:
        """The states of one text, as in `Answered`."""
        return self._run(tokens[None, :-1].to(self.device.place), use_cache=False)[0].bfloat16()

    def answer(
        self, prompts: Sequence[list[int]], greedy: Sequence[bool], longest: int, go_on: Callable[[], bool]
    ) -> Iterator[Answered]:
        """In order. Answers are cut short, and may be empty, once `go_on` is false."""
        place = self.device.place
        count = len(prompts)
        shared = 0 if self.shape.recurrence else _shared_start(prompts)  # a convolution would see the padding after it
        width = max(map(len, prompts))
        slots = width + min(longest, self.shape.max_positions - width)
        # Padding goes after what all prompts start with, which is then read only once.
        tokens = torch.zeros(count, slots, dtype=torch.long)
        real = torch.ones(count, slots, dtype=torch.bool)
        for row, prompt in enumerate(prompts):
            gap = width - len(prompt)
            tokens[row, :width] = torch.tensor([*prompt[:shared], *[0] * gap, *prompt[shared:]])
            real[row, shared : shared + gap] = False
        tokens = tokens.to(place)
        real = real.to(place)
        cold = torch.tensor(greedy, device=place)
        positions = (real.cumsum(1) - 1).clamp(min=0)
        states = torch.empty(count, slots, len(self._tapped) + 1, self.shape.width, dtype=torch.bfloat16)
        cache = RoomyCache(self._types, count, slots)
        live = torch.arange(count, device=place)
        lengths = torch.full((count,), slots, device=place)

        chunk = max(_PREFILL_TOKENS // count, 2)  # transformers takes a lone token for no padding
        start = 0
        while start < slots - 1 and len(live) and go_on():
            end = shared if start < shared else max(min(start + chunk, width), start + 1)
            rows = live[:1] if start < shared else live
            settings = {"attention_mask": real[rows, :end], "position_ids": positions[rows, start:end]}
            found = self._run(tokens[rows, start:end], **settings, **{self._cache_argument: cache})
            states[live.cpu(), start:end] = found.bfloat16().cpu()
            start = end
            if end < width:
                continue
            tokens[live, end] = chosen = self._choose(found[:, -1, -1], cold[live])
            ended = live[torch.isin(chosen, self._ends)]
            lengths[ended] = lengths[ended].clamp(max=end + 1)
            if 8 * int((going := lengths[live] == slots).sum()) < 7 * len(live):  # moving the cache takes a while
                cache.keep_rows(going)
                live = live[going]
        for row, prompt in enumerate(prompts if start >= width else ()):
            kept = real[row, : min(int(lengths[row]), start + 1)].cpu().nonzero()[:, 0]
            yield Answered(tokens[row].cpu()[kept], len(prompt), states[row, kept[:-1]])

    def capped(self, logits: Tensor) -> Tensor:
        cap = self.shape.logit_cap
        return cap * (logits / cap).tanh() if cap else logits

    def _choose(self, final: Tensor, greedy: Tensor) -> Tensor:
        logits, ids = (final.to(self.head.dtype) @ self.head.T).float().topk(min(_CHOICES, len(self.head)))
        drawn = torch.multinomial((self.capped(logits) / _TEMPERATURE).softmax(-1), 1)
        return ids.gather(1, drawn.masked_fill(greedy[:, None], 0))[:, 0]

    def _run(self, tokens: Tensor, **settings: Any) -> Tensor:
        final = self._decoder(input_ids=tokens, **{"use_cache": True} | settings).last_hidden_state
        return torch.stack([*self._tapped.values(), final], dim=2)

    def _note(self, tap: int, layer: torch.nn.Module, inputs: tuple[Tensor, ...], output: Any = None) -> None:
        found = inputs if output is None else output
        self._tapped[tap] = found[0] if isinstance(found, tuple) else found


def _shared_start(prompts: Sequence[list[int]]) -> int:
    """How many leading tokens all have in common, with at least one left to each."""
    first = min(prompts)
    last = max(prompts)
    most = min(map(len, prompts)) - 1
    return next((index for index in range(most) if first[index] != last[index]), most)
