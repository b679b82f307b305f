"""Drafts that have another tokenizer than the target."""

import copy
import string

import numpy as np
import pytest
import tokenizers
import torch
from click.testing import CliRunner
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from foredraft import ForedraftError, Generator, cli
from foredraft.exporter.calibration.activations import conversations
from foredraft.runtime.decoding.model_runner import ModelRunner
from foredraft.runtime.decoding.passes import run
from foredraft.runtime.decoding.token_sequence import TokenSequence
from foredraft.runtime.drafters.cross_tokenizer import CrossTokenizerDrafter
from foredraft.runtime.drafters.retokenizer import Retokenizer
from foredraft.runtime.text.tokenizer import Tokenizer
from support import (
    HELLO,
    VOCABULARY,
    ScriptedBackend,
    byte_tokenizer,
    interrupted,
    make_bundle,
    save_checkpoint,
    tiny_model,
)

TEXT = "\n".join(turn for turns in conversations() for turn in turns)
SAMPLING = [{}, {"temperature": 0.9, "top_k": 20, "seed": 5}, {"repetition_penalty": 1.4}]


def trained(kind, size):
    """Byte-level, or in either way that SentencePiece is converted, both of which put a space before a text."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else []
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    if kind == "normalized":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if kind != "bytes":
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer(tokenizer.to_str(), kind)


def listed(*pieces, special=()):
    """A token for each piece, joined with no spaces. The longest piece that fits is taken."""
    model = models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="?", continuing_subword_prefix="")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.FixedLength(64), decoders.Fuse()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def wrapped(*pieces, **more):
    return Tokenizer(listed(*pieces, **more).to_str(), "")


@pytest.mark.matrix(quick="-0$")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "kinds", [("bytes", "bytes"), ("bytes", "spaces"), ("spaces", "bytes"), ("bytes", "normalized")]
)
def test_translating_as_the_text_grows_equals_encoding_it_whole(kinds, seed):
    target, draft, random = trained(kinds[0], 700 - 200 * seed), trained(kinds[1], 500), np.random.default_rng(seed)
    whole = target.encode(TEXT[900 * seed :][:1500], add_special_tokens=False)
    retokenizer, tokens = Retokenizer(target, draft), TokenSequence(whole[: random.integers(1, 60)])
    while len(tokens) < len(whole):
        path = whole[len(tokens) :][: random.integers(5)]
        expected = draft.encode(target.decode(tokens + path), add_special_tokens=True)
        assert retokenizer.ids(tokens, path) == expected
        tokens += whole[len(tokens) :][: random.integers(1, 7)]
    assert retokenizer.ids(whole[:9]) == draft.encode(target.decode(whole[:9]), add_special_tokens=True)


@pytest.mark.parametrize("text", [TEXT, "aab" * 400], ids=["prose", "no shared boundary"])
def test_a_step_encodes_only_the_end_of_the_text(monkeypatch, text):
    target, draft = Tokenizer(byte_tokenizer().to_str(), ""), wrapped("?", "a", "b", "aab" * 21 + "a", *"ecdnot ")
    retokenizer, tokens, lengths, spell = Retokenizer(target, draft), TokenSequence(), [], target.spell
    monkeypatch.setattr(target, "spell", lambda ids: lengths.append(len(ids)) or spell(ids))
    for token in target.encode(text, add_special_tokens=False)[:700]:
        tokens.append(token)
        retokenizer.ids(tokens)
    assert max(lengths) <= 100


def test_a_turn_marker_is_kept_if_the_draft_has_it_and_is_otherwise_a_line_break():
    target = wrapped("?", "a", "\n", special=["<both>", "<own>"])
    draft = wrapped("?", "\n", "b", "a", special=["<both>"])
    assert Retokenizer(target, draft).ids([1, 3, 4, 1, 200]) == [3, 4, 1, 3]  # 200 only pads the vocabulary


def test_pieces_keep_their_leading_space_and_are_empty_unless_they_are_text():
    """With the decoder of Llama 2, Mistral and Phi-3."""
    pieces = ["<s>", "<0x0A>", "<0x41>", "<0xE6>", "▁the", "A", "▁"]
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    assert Tokenizer(tokenizer.to_str(), "").pieces() == ["", "\n", "A", "", " the", "A", " "]


def guesses(text, predict, context=99):
    """The target spells numbers by digit, and the draft has whole ones."""
    target = wrapped("?", "in", " ", " the", " then", ".", *string.digits)
    draft = wrapped("?", "in", " ", " the", " then", ".", " 19", " 1984", " there", " 1")

    def logits(ids):
        return {draft.id_of(piece): 20 + np.log(chance) for piece, chance in predict.get(draft.decode(ids), {}).items()}

    drafter = CrossTokenizerDrafter(ModelRunner(ScriptedBackend(logits, context), "draft"), draft, target, VOCABULARY)
    if (scores := run(drafter.scores(target.encode(text, add_special_tokens=False), ()))) is None:
        return None
    chances = np.exp(scores.logits(0).astype(float))
    assert scores.top_ids[0, 0] == chances.argmax()
    return {target.decode([n]): round(chance, 3) for n, chance in enumerate(chances / chances.sum()) if chance > 1e-3}


def test_a_guess_counts_for_the_longest_target_token_that_it_starts_with():
    predict = {"in": {" the": 0.2, " there": 0.25, " then": 0.4, " 1984": 0.15}}
    assert guesses("in", predict) == {" the": 0.45, " then": 0.4, " ": 0.15}


def test_the_text_may_end_inside_a_token_of_the_draft():
    predict = {"in": {" 1984": 0.6, " 19": 0.2, " then": 0.2}, "in 19": {".": 1.0}}
    assert guesses("in ", predict)["1"] == 1  # " then" is ruled out: the target would have written it whole
    assert guesses("in 19", predict) == {"8": 0.75, ".": 0.25}
    assert guesses("in 19", predict, context=1) is None


@pytest.fixture(scope="module")
def renumbered(tmp_path_factory):
    """A target, and the same model with its tokens in the opposite order. Ids taken as they are would all be wrong."""
    folder, pieces = tmp_path_factory.mktemp("renumbered"), ["?", *string.ascii_letters]
    target = tiny_model(vocab_size=len(pieces))
    draft = copy.deepcopy(target)
    for table in (draft.model.embed_tokens, draft.lm_head):
        table.weight.data = torch.flip(table.weight.data, [0])
    saved = (
        save_checkpoint(folder / "a", target, listed(*pieces)),
        save_checkpoint(folder / "b", draft, listed(*pieces[::-1])),
    )
    return make_bundle(folder / "bundle", *saved)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "top_k": 10, "seed": 5}], ids=str)
def test_a_perfect_draft_is_accepted_through_the_text(renumbered, options):
    with Generator(renumbered) as generator:
        plain = generator.generate("hello", max_tokens=101, speculate="off", **options)
        drafted = generator.generate("hello", max_tokens=101, speculate="model", draft_tokens=4, **options)
    assert drafted.token_ids == plain.token_ids and drafted.stats.accepted == drafted.stats.drafted == 80


def test_an_interrupt_anywhere_leaves_the_next_call_drafting_as_well(renumbered):
    with Generator(renumbered, threads=1) as generator:

        def call():
            return generator.generate("hello" * 5, max_tokens=9, speculate="model", draft_tokens=3)

        expected, nth = call(), 1
        while interrupted(call, ("runtime/drafters/retokenizer.py", "runtime/drafters/cross_tokenizer.py"), nth):
            again = call()
            assert (again.token_ids, again.stats.accepted) == (expected.token_ids, 6)
            nth += 23
    assert nth > 500


@pytest.fixture(scope="module")
def mismatched(tmp_path_factory, checkpoints):
    """The target writes broken characters, and the draft knows few, and holds less text."""
    folder = tmp_path_factory.mktemp("mismatched")
    tokenizer = tokenizers.Tokenizer.from_str(trained("spaces", 300)._inner.to_str())
    draft = save_checkpoint(folder / "draft", tiny_model(1, vocab_size=290, max_position_embeddings=48), tokenizer)
    return draft, make_bundle(folder / "bundle", checkpoints[0], draft, "int6", draft_vocabulary=256)


@pytest.mark.matrix(quick="{}-auto")
@pytest.mark.parametrize("speculate", ["model", "auto"])
@pytest.mark.parametrize("options", SAMPLING, ids=str)
@pytest.mark.parametrize("prompt", [HELLO, "漢", [VOCABULARY - 1], TEXT[:200]], ids=lambda prompt: str(prompt)[:9])
def test_the_output_is_unchanged_whatever_the_draft_makes_of_the_text(mismatched, prompt, options, speculate):
    with Generator(mismatched[1]) as generator:
        plain = generator.generate(prompt, max_tokens=150, speculate="off", **options)
        drafted = generator.generate(prompt, max_tokens=150, speculate=speculate, **options)
    assert drafted.token_ids == plain.token_ids
    assert speculate == "auto" or bool(drafted.stats.drafted) == (prompt != TEXT[:200])


def test_a_seed_repeats_under_the_rejection_rule(mismatched):
    options = {"temperature": 1, "accept": "rejection", "seed": 3, "max_tokens": 20}
    with Generator(mismatched[1]) as generator:
        first, _, again = (generator.generate(prompt, **options) for prompt in ("the", "then an", "the"))
    assert first.token_ids == again.token_ids and first.stats.drafted


def test_export_says_what_translation_costs_and_a_shared_tokenizer_needs_no_note(checkpoints, mismatched, tmp_path):
    def notes(draft):
        arguments = ["export", str(checkpoints[0]), "--draft", str(draft), "-o", str(tmp_path / "out"), "--force"]
        return CliRunner().invoke(cli.main, arguments).stderr

    assert "another tokenizer" not in notes(checkpoints[1])
    note = notes(mismatched[0])
    assert all(part in note for part in ("another tokenizer", "% of the target's", "tokens for each", "stops guessing"))
    assert "its own: translated" in CliRunner().invoke(cli.main, ["inspect", str(tmp_path / "out")]).stdout
    (tmp_path / "out" / "draft.tokenizer.json").unlink()
    with pytest.raises(ForedraftError, match=r"draft\.tokenizer\.json is missing"):
        Generator(tmp_path / "out")
