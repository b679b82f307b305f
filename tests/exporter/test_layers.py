"""A new kind of block needs its definition and a writer in each dialect, and nothing else."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.bundle.reference import read_reference
from foredraft.exporter.dialects import DIALECTS
from foredraft.exporter.families.llama import Llama
from foredraft.exporter.layers.basic import Linear
from heads import medusa
from support import make_bundle, together

PROMPT = list(range(3, 20))


@dataclass(frozen=True)
class SquaredRelu:
    up: Linear
    down: Linear

    def compute(self, x, sample):
        hidden = np.square(np.maximum(self.up.compute(x), 0))
        calibrated = replace(self, up=sample.calibrator(x)(self.up), down=sample.calibrator(hidden)(self.down))
        return self.down.compute(hidden), calibrated


@pytest.fixture
def new_family(monkeypatch):
    """Llama, with that block in place of its MLP."""
    monkeypatch.setattr(
        Llama, "feed_forward", lambda self, layer, index: SquaredRelu(*self.mlp_projections(layer.under("mlp"))[1:])
    )


@pytest.fixture
def written(new_family, monkeypatch):
    """Gives every dialect a writer for it. Holds the blocks that they were given."""
    blocks = []

    def with_writer(dialect):
        class Extended(dialect):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self._feed_forwards |= {SquaredRelu: self._squared_relu}

            def _squared_relu(self, x, block):
                blocks.append(block)
                x = self._graph.op("Relu", self._linear(x, block.up))
                return self._linear(self._graph.op("Mul", x, x), block.down)

        return Extended

    for backend, dialect in DIALECTS.items():
        monkeypatch.setitem(DIALECTS, backend, with_writer(dialect))
    return blocks


@pytest.mark.parametrize("backend", ["cpu", "cuda", "tensorrt"])
def test_its_graph_matches_its_own_definition(written, checkpoint, tmp_path, backend):
    bundle = make_bundle(tmp_path / "out", checkpoint, backend=backend)
    reference = read_reference(open_bundle(bundle))
    with Generator(bundle, "cpu") as generator:
        logits = generator.logits(reference.tokens)
    ours = np.take_along_axis(logits, np.array(reference.top_ids), axis=1)
    expected = np.array(reference.top_logprobs)
    np.testing.assert_allclose(ours - ours[:, :1], expected - expected[:, :1], atol=1e-3)
    assert len(written) == 2


def test_it_is_calibrated_batched_and_read_by_a_head(written, checkpoint, model, tmp_path):
    medusa(tmp_path / "head", model)
    with Generator(make_bundle(tmp_path / "out", checkpoint, tmp_path / "head", "int4")) as generator:
        alone = generator.generate(PROMPT, max_tokens=12, speculate="off").token_ids
        batched = together(generator, [(PROMPT, {"max_tokens": 12, "draft_tokens": 2})] * 2)
    assert [result.token_ids for result in batched] == [alone, alone] and batched[0].stats.drafted
    assert [block.down.input_power.shape for block in written] == [(160,), (160,)]


def test_a_dialect_without_a_writer_refuses_it_by_name(new_family, checkpoint, tmp_path):
    with pytest.raises(ForedraftError, match=r"no SquaredRelu layers.*another `--backend`"):
        make_bundle(tmp_path / "out", checkpoint)
    assert not (tmp_path / "out").exists()
