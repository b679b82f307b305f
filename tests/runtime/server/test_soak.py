"""Many mixed requests over HTTP: each is answered, refused or known to have left, and none leaves anything behind."""

import gc

import pytest
import soak

from foredraft import Generator
from foredraft.runtime.decoding.request import Request


@pytest.mark.slow
def test_none_is_lost_and_none_is_kept(bundles):
    with Generator(bundles["int6"], threads=1, max_queue=4) as generator:
        outcomes, _ = soak.soak(generator, 400)
        generator.generate([5], max_tokens=1)
        gc.collect()
        assert not [held for held in gc.get_objects() if type(held) is Request and held.options.seed in soak.SEEDS]
    assert outcomes.total() == 400 and {"answered", "streamed", "left", "400"} <= set(outcomes)
    assert set(outcomes) <= {"answered", "streamed", "left", "400", "429"}
