"""Images in a prompt: with every drafter, across requests, and where they are refused."""

import asyncio
import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.paging import PAGE
from foredraft.engines.vision.encoder import Encoder
from foredraft.runtime.images.parts import MOST_IMAGES
from heads import KINDS, assistant
from support import byte_tokenizer, make_bundle, pipeline, save_checkpoint, tiny_model
from vision import (
    IMAGE,
    OPTIONS,
    VOCABULARY,
    difference,
    inline,
    picture,
    reference_logprobs,
    save_multimodal,
    saved,
    text_model,
    tokenizer,
    user,
)

PHOTO = picture(50, 37)
CHAT = [user("abc abc abc", PHOTO, "What is this? abc abc")]


@pytest.fixture
def seeing(vision_bundles):
    with Generator(vision_bundles("smolvlm"), threads=1) as generator:
        yield generator


@pytest.fixture
def encoded():
    """Counts the views that are encoded."""
    with mock.patch.object(Encoder, "encode", autospec=True, side_effect=Encoder.encode) as encode:
        yield encode


def nearly(image):
    """With one pixel changed, near the end."""
    other = image.copy()
    other.putpixel((image.width - 2, image.height - 2), (255, 0, 255))
    return other


def _draft_model(folder, target):
    save_checkpoint(folder, tiny_model(vocab_size=VOCABULARY, max_position_embeddings=1024), tokenizer())


def _other_tokenizer(folder, target):
    save_checkpoint(folder, tiny_model(max_position_embeddings=1024), byte_tokenizer(reverse=True))


DRAFTERS = {
    "lookup": ("smolvlm", None, "lookup"),
    "recycle": ("gemma3", None, "recycle"),
    "draft": ("qwen3_5", _draft_model, "model"),
    "other tokenizer": ("smolvlm", _other_tokenizer, "model"),
    "eagle3": ("qwen3_vl", KINDS["eagle3"], "head"),
    "dflash": ("gemma3", KINDS["dflash"], "head"),
    "medusa": ("smolvlm", KINDS["medusa"], "head"),
    "assistant": ("gemma4", assistant, "head"),
}


@pytest.mark.matrix(quick="^(draft|eagle3)-kernels")
@pytest.mark.parametrize("operators", ["kernels", "standard"])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_every_drafter_guesses_after_an_image_and_changes_no_bit(request, tmp_path, drafter, operators):
    if operators == "standard":
        request.getfixturevalue("standard_operators")
    name, make, speculate = DRAFTERS[drafter]
    if draft := make and tmp_path / "draft":
        make(draft, text_model(name))
    bundle = make_bundle(tmp_path / "out", save_multimodal(tmp_path / "in", name), draft, "int8")
    chats = CHAT, [*CHAT, {"role": "assistant", "content": "abc"}, user(picture(19, 70, 1))]
    # The bias makes the answer repeat the prompt's letters, which gives lookup something to find.
    bias = dict.fromkeys(tokenizer().encode("abc ").ids, 4)
    options = OPTIONS | {"max_tokens": 20, "logit_bias": OPTIONS["logit_bias"] | bias}
    with Generator(bundle, threads=1) as generator:
        expected = [generator.generate(chat, **options, speculate="off", cache_salt=str(len(chat))) for chat in chats]
        for chat, plain in zip(chats, expected, strict=True):
            result = generator.generate(chat, **options, speculate=speculate, draft_tokens=3)
            assert result.stats.drafted and (result.token_ids, result.logprobs) == (plain.token_ids, plain.logprobs)


def test_every_spelling_is_the_same_image(seeing, encoded, tmp_path):
    (path := tmp_path / "a photo.png").write_bytes(saved(PHOTO))
    spellings = [PHOTO, path, {"type": "image", "image": str(path)}, saved(PHOTO), inline(PHOTO), saved(PHOTO, "BMP")]
    first, *rest = (seeing.generate([user(image, "What?")], **OPTIONS) for image in spellings)
    assert all(each.token_ids == first.token_ids for each in rest)
    assert all(each.stats.reused_tokens == first.stats.prompt_tokens - 1 for each in rest)
    assert encoded.call_count == 3 * 3 + 1
    assert asyncio.run(seeing.agenerate([user(PHOTO, "What?")], **OPTIONS)).token_ids == first.token_ids


def test_an_image_is_encoded_once_in_its_scope_wherever_it_stands(seeing, encoded):
    seeing.generate(CHAT, max_tokens=1)
    views = encoded.call_count
    moved = [user("Another opening", PHOTO, "and again", PHOTO)]
    assert difference("smolvlm", moved, seeing.generate(moved, **OPTIONS)) < 1e-3
    assert encoded.call_count == views
    assert seeing.generate(CHAT, max_tokens=1, cache_salt="another").stats.reused_tokens == 0
    assert encoded.call_count == 2 * views


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "qwen3_5"])
def test_one_pixel_makes_another_image_in_memory_and_on_disk(vision_bundles, tmp_path, encoded, name):
    def ask(generator, image):
        chat = [user("x" * PAGE, image, "y" * 3 * PAGE)]
        result = generator.generate(chat, **OPTIONS)
        assert difference(name, chat, result) < 1e-3
        return result.stats.reused_tokens

    bundle = vision_bundles(name)
    with Generator(bundle, threads=1, prompt_cache=tmp_path) as generator:
        ids = generator.tokenize([user("x" * PAGE, PHOTO)])
        end = len(ids) - ids[::-1].index(IMAGE)
        assert ask(generator, PHOTO) == 0 and ask(generator, nearly(PHOTO)) < end - 1
    encoded.reset_mock()
    with Generator(bundle, threads=1, prompt_cache=tmp_path) as generator:
        assert ask(generator, PHOTO) > end and not encoded.called
        assert ask(generator, picture(50, 37, 1)) < end - 1


def test_counting_a_chats_tokens_decodes_no_image_again(seeing):
    chat = [user(saved(PHOTO), "What?")]
    seeing.generate(chat, max_tokens=1)
    with mock.patch("foredraft.runtime.images.decoding.upright", side_effect=SystemExit):
        assert seeing.tokenize(chat).count(IMAGE) == 90


def test_the_callers_image_may_change_once_the_call_has_returned(seeing):
    own = PHOTO.copy()
    stream = seeing.stream([user(own, "What?")], **OPTIONS)
    own.paste("red", (0, 0, 50, 37))
    tokens = [token for piece in stream for token in piece.token_ids]
    assert tokens == seeing.generate([user(PHOTO, "What?")], **OPTIONS, cache_salt="cold").token_ids


def test_an_image_token_in_the_users_text_stays_text(seeing):
    plain, spelled = (seeing.tokenize([user(PHOTO, text)]) for text in ("a", "<image><global-img>"))
    assert spelled.count(IMAGE) == plain.count(IMAGE) and len(spelled) > len(plain) + 10


def test_low_detail_takes_fewer_tokens(seeing, monkeypatch):
    monkeypatch.setattr("foredraft.runtime.images.reader.LOW_DETAIL_TOKENS", 20)
    counts = [seeing.tokenize([user(inline(PHOTO, detail=detail))]).count(IMAGE) for detail in ("low", "auto")]
    assert counts == [9, 90]


def test_the_prompts_text_is_scored_and_its_image_rows_are_not(seeing):
    result = seeing.generate(CHAT, max_tokens=0, prompt_logprobs=0)
    ids, expected = seeing.tokenize(CHAT), reference_logprobs("smolvlm", CHAT)
    for slot, entry in enumerate(result.prompt_logprobs):
        if slot == 0 or IMAGE in ids[slot - 1 : slot + 1]:
            assert entry is None
        else:
            assert entry.logprob == pytest.approx(expected[slot - 1, ids[slot]], abs=1e-3)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}], "no other is fetched"),
        ([{"type": "image_url", "image_url": {"url": __file__}}], "no other is fetched"),
        ([{"type": "image_url", "image_url": {"url": "data:image/png;base64,abcde"}}], "not in base64"),
        ([{"type": "image_url", "image_url": {}}], "Image 1 is missing"),
        ([{"type": "image", "image": "nowhere.png"}], "Cannot read the image nowhere.png"),
        ([PHOTO, saved(PHOTO)[:-40]], "Image 2 is damaged or cut short"),
        ([PHOTO] * (MOST_IMAGES + 1), "more than 64 images"),
        ([PHOTO] * 12, "Send fewer images"),
        ([{"type": "input_audio", "input_audio": {}}], "only text and images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_comes_before_decoding_and_the_next_request_is_answered(seeing, parts, message):
    decoding = mock.patch("foredraft.runtime.images.decoding.upright", side_effect=SystemExit)
    with decoding, pytest.raises(ForedraftError, match=message):
        seeing.generate([user(*parts)])
    assert difference("smolvlm", CHAT, seeing.generate(CHAT, **OPTIONS)) < 1e-3


def test_a_text_model_refuses_an_image(generator):
    with pytest.raises(ForedraftError, match="reads only text"):
        generator.generate(CHAT)
    assert not generator.takes_images


def test_text_needs_neither_pillow_nor_the_encoder(vision_bundles):
    script = (
        "import sys; sys.modules['PIL'] = None\n"
        "from foredraft import Generator\n"
        "from foredraft.engines.vision.encoder import Encoder\n"
        "del Encoder.loaded\n"
        "generator = Generator(sys.argv[1])\n"
        "print(len(generator.generate([{'role': 'user', 'content': 'Hi'}], max_tokens=3).token_ids))\n"
        "generator.generate([{'role': 'user', 'content': [{'type': 'image', 'image': b''}]}])"
    )
    done = subprocess.run([sys.executable, "-c", script, vision_bundles("smolvlm")], capture_output=True, text=True)
    assert done.stdout == "3\n" and "needs Pillow" in done.stderr and "[vision]" in done.stderr


def test_the_first_image_may_come_after_the_bundle_is_gone(vision_bundles, tmp_path):
    bundle = shutil.copytree(vision_bundles("smolvlm"), tmp_path / "bundle")
    with Generator(bundle, threads=1) as generator:
        shutil.rmtree(bundle)
        assert difference("smolvlm", CHAT, generator.generate(CHAT, **OPTIONS)) < 1e-3


def test_a_damaged_encoder_fails_its_request_alone(vision_bundles, tmp_path):
    bundle = shutil.copytree(vision_bundles("smolvlm"), tmp_path / "bundle")
    with (bundle / "vision.weights").open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"damaged!")
    with Generator(bundle, threads=1) as generator:
        with pytest.raises(ForedraftError, match=r"vision\.weights"):
            generator.generate(CHAT)
        text = [{"role": "user", "content": "abc"}]
        assert difference("smolvlm", text, generator.generate(text, **OPTIONS)) < 1e-3


def test_an_encoder_that_computes_wrongly_is_never_used(seeing):
    run = "foredraft.engines.vision.on_onnxruntime._Session.run"
    features = pipeline(seeing).bundle.manifest.vision.width
    wrong = mock.patch(run, return_value=np.ones((6, features), np.float32))
    with wrong, pytest.raises(ForedraftError, match="is wrong here"):
        seeing.generate(CHAT)
