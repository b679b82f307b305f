"""Reading a mixture of experts, whether a checkpoint has tensors for each expert or one stack for them all."""

import msgspec

from ..layers.basic import Linear, join
from ..layers.experts import Experts
from ..layers.layer import Activation
from .loading import Weights

_STACKS = ("experts.gate_up_proj", "experts.down_proj")


def check_routing(experts: int, chosen: int) -> None:
    if not 0 < chosen <= experts:
        raise msgspec.ValidationError(f"a token can't be routed to {chosen} of {experts} experts")


def read_experts(
    weights: Weights,
    router: Linear,
    chosen: int,
    inner: int,
    activation: Activation,
    stacks: tuple[str, str] | None = None,
) -> Experts:
    """Returns a block of experts, which reads each expert's weights only when they are asked for.

    `stacks` names the stacked gate-and-up tensor and the stacked down tensor, if they don't have the usual names.
    """
    count, width = router.weight.shape
    first, second = stacks or _STACKS
    is_stacked = weights.has(first)

    def gate_and_up(expert: int) -> Linear:
        if is_stacked:
            return Linear(weights.read_part(first, expert, count, 2 * inner, width))
        return join(*(weights.linear(f"experts.{expert}.{name}", inner, width) for name in ("gate_proj", "up_proj")))

    def down(expert: int) -> Linear:
        if is_stacked:
            return Linear(weights.read_part(second, expert, count, width, inner))
        return weights.linear(f"experts.{expert}.down_proj", width, inner)

    adapted = weights.tensors.adapted_experts
    return Experts(
        router,
        chosen,
        inner,
        adapted(weights.prefix + _STACKS[0], gate_and_up, count, 2 * inner, width),
        adapted(weights.prefix + _STACKS[1], down, count, width, inner),
        activation,
    )
