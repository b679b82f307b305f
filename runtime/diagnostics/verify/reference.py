"""Comparing the backend's logits with those that export computed from the unquantized checkpoint."""

from ....engines.bundle.reference import compare, read_reference
from ....engines.vision.encoder import Encoder
from ....errors import ForedraftError
from ..instrumented import InstrumentedGenerator
from .check import Check


def check_reference(generator: InstrumentedGenerator) -> Check:
    graph = generator.bundle.manifest.target
    reference = read_reference(generator.bundle)
    if reference is None:
        remedy = "Export its checkpoint with `--via optimum`" if graph.traced else "Export it again"
        return Check("reference", "skipped", f"the bundle has no reference values. {remedy} to add them")
    rows = (scores.logits(row) for scores, row in generator.target.score_each(reference.tokens))
    found = compare(reference, graph.precision, rows)
    return Check.judged(
        "reference",
        found.passed,
        f"{found}, against the unquantized model",
        f"The target's weights or its engine are wrong: on {generator.backend}, its logits are further from the "
        f"checkpoint's than {graph.precision} explains, most of all at position {found.worst_position}. "
        "Export and build it again. If that changes nothing, choose a finer `--precision`, or another backend.",
        mean_kl=found.mean_kl,
        largest_kl=found.largest_kl,
        top_1_agreement=found.agreement,
    )


def check_encoder(encoder: Encoder) -> Check:
    name = "image encoder"
    try:
        encoder.loaded()
    except ForedraftError as error:
        return Check(name, "failed", "it can't be loaded, or its features are wrong", str(error))
    if encoder.error is None:
        return Check(name, "skipped", "the bundle has no reference values. Export it with onnxruntime installed")
    detail = f"its features for a sample picture are within {encoder.error:.1%} of the unquantized encoder's"
    return Check(name, "passed", detail, figures={"relative_error": encoder.error})
