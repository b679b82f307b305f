"""The prompts that a target writes for itself."""

import pytest

from foredraft import Generator
from foredraft.exporter.own_prompts import PromptWriter
from support import edit_json, make_bundle, pipeline


@pytest.mark.parametrize("has_template", [True, False])
def test_a_seed_gives_the_same_varied_openings_which_leave_room_to_answer(bundles, checkpoint, tmp_path, has_template):
    bundle = bundles["fp32"]
    if not has_template:
        edit_json(checkpoint / "tokenizer_config.json", remove=["chat_template"])
        bundle = make_bundle(tmp_path / "bundle", checkpoint)
    with Generator(bundle, threads=1) as generator:
        tokenizer = pipeline(generator).tokenizer
        writers = [PromptWriter(tokenizer, generator.tokenize, generator.context, seed) for seed in (0, 0, 1)]
        openings, again, others = ([writer.opening(number) for number in range(4)] for writer in writers)
        assert openings == again and len({opening.text for opening in openings + others}) == 8
        for opening in openings:
            assert len(opening.ids) + opening.max_tokens <= generator.context // 2
            written = generator.tokenize(" and more")[-3:]
            question = writers[0].question(opening, written)
            assert opening.text.strip() in question.content and "TEXT" not in question.content
