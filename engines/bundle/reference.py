"""The schema of a bundle's reference values: what its target should compute, from a pass with no quantization."""

import msgspec

from ...errors import ForedraftError
from .reader import Bundle


class Reference(msgspec.Struct, frozen=True):
    tokens: list[int]
    # After each token, the likeliest next ones, best first, and their natural-log probabilities.
    top_ids: list[list[int]]
    top_logprobs: list[list[float]]

    def __post_init__(self) -> None:
        lists = (self.top_ids, self.top_logprobs)
        widths = {len(row) for rows in lists for row in rows}
        if {len(rows) for rows in lists} != {len(self.tokens)} or len(widths) != 1 or 0 in widths:
            raise ValueError("its lists are empty, or differ in length")


def read_reference(bundle: Bundle) -> Reference | None:
    graph = bundle.manifest.target
    if graph.reference is None:
        return None
    try:
        reference = msgspec.json.decode(bundle.read_text(graph.reference), type=Reference)
        ids = set(reference.tokens).union(*reference.top_ids)
        sizes = graph.geometry
        if min(ids) < 0 or max(ids) >= sizes.vocabulary or len(reference.tokens) > sizes.context:
            raise ValueError("its tokens don't fit the target")
    except (ValueError, msgspec.DecodeError) as error:
        raise ForedraftError(
            f"{bundle.folder / graph.reference} holds no valid reference values ({error}). Export the bundle again."
        ) from None
    return reference
