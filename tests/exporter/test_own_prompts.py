"""The prompts that a target writes for itself."""

from itertools import islice

import pytest

from foredraft import Generator
from foredraft.exporter.own_prompts import own_prompts
from support import edit_json, make_bundle


@pytest.mark.parametrize("has_template", [True, False])
def test_a_seed_gives_the_same_varied_prompts_which_the_target_can_answer(bundles, checkpoint, tmp_path, has_template):
    bundle = bundles["fp32"]
    if not has_template:
        edit_json(checkpoint / "tokenizer_config.json", remove=["chat_template"])
        bundle = make_bundle(tmp_path / "bundle", checkpoint)
    with Generator(bundle, threads=1) as generator:
        prompts, again, others = ([*islice(own_prompts(generator, seed), 4)] for seed in (0, 0, 1))
        assert prompts == again and len({str(prompt) for prompt in prompts + others}) == 8
        for prompt in prompts:
            assert isinstance(prompt, list if has_template else str)
            assert len(generator.generate(prompt, max_tokens=2).token_ids) == 2
