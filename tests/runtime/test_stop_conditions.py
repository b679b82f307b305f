"""Where output ends, and what is streamed on the way, with models that recite a script."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from foredraft.runtime.text.detokenizer import Detokenizer
from foredraft.runtime.text.stop_strings import StopFilter
from support import BOS, END_OF_TURN, EOS, byte_tokenizer, encode, sequence_of

LENGTHS = [0, 1, 2, 5, 20]


def reciting(script):
    return lambda tokens: script[(len(tokens) - 1) % len(script)]


def both_ways(generator, **options):
    """The result, after checking that the stream joins up to it."""
    chunks = list(generator.stream([BOS], logprobs=1, **options))
    result = generator.generate([BOS], logprobs=1, **options)
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert [token for chunk in chunks for token in chunk.token_ids] == result.token_ids
    assert [entry for chunk in chunks for entry in chunk.logprobs] == result.logprobs
    assert [entry.token_id for entry in result.logprobs] == result.token_ids
    assert all(chunk.finish_reason is None and chunk.stats is None for chunk in chunks[:-1])
    assert chunks[-1].finish_reason == result.finish_reason
    assert chunks[-1].stats.new_tokens == result.stats.new_tokens == len(result.token_ids)
    assert result.stats.accepted <= max(result.stats.new_tokens - 1, 0)
    return result


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("end", [EOS, END_OF_TURN])
def test_an_end_token_inside_a_draft_ends_the_output_and_the_cache(scripted, length, end):
    generator = scripted(reciting([*encode("abc"), end, *encode("more")]))
    result = both_ways(generator, draft_tokens=length)
    assert (result.text, result.token_ids, result.finish_reason) == ("abc", [*encode("abc"), end], "stop")
    held = sequence_of(generator).target._cached
    assert held == [BOS, *result.token_ids][: len(held)]


@pytest.mark.parametrize("limit", [0, 1, 2, 3, 7])
def test_max_tokens_is_exact_however_many_drafts_would_be_accepted(scripted, limit):
    result = both_ways(scripted(reciting(encode("abcdefghij"))), max_tokens=limit, draft_tokens=5)
    assert (result.text, len(result.token_ids), result.finish_reason) == ("abcdefghij"[:limit], limit, "length")


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize(
    ("limit", "stop", "text", "reason"),
    [(3, "cd", "abc", "length"), (4, "cd", "ab", "stop"), (5, "cd", "ab", "stop"), (7, None, "abcdef", "stop")],
)
def test_of_a_stop_and_the_limit_the_earlier_wins_and_a_tie_is_a_stop(scripted, length, limit, stop, text, reason):
    generator = scripted(reciting([*encode("abcdef"), EOS]))
    result = both_ways(generator, max_tokens=limit, stop=stop, draft_tokens=length)
    assert (result.text, result.finish_reason) == (text, reason)


def test_counts_end_at_the_token_that_completes_a_stop_string(scripted):
    generator = scripted(reciting(encode("abcdefghij")))
    result = both_ways(generator, stop="cd", draft_tokens=8)
    assert (result.text, result.token_ids) == ("ab", encode("abcd"))
    assert (result.stats.target_steps, result.stats.drafted, result.stats.accepted) == (1, 8, 3)
    assert sequence_of(generator).target._cached == [BOS, *encode("abcd")]


def test_a_rejected_draft_still_yields_the_targets_token(scripted):
    result = both_ways(scripted(reciting(encode("abcde")), reciting(encode("z"))), max_tokens=5, draft_tokens=2)
    assert (result.text, result.stats.target_steps, result.stats.accepted) == ("abcde", 4, 0)


@pytest.mark.parametrize("length", LENGTHS)
def test_characters_split_over_tokens_arrive_whole(scripted, length):
    text = "ř 漢字👩‍👩‍👧 é"
    generator = scripted(reciting([*encode(text), EOS]))
    assert both_ways(generator, draft_tokens=length).text == text
    for limit in range(len(encode(text))):
        cut = both_ways(generator, draft_tokens=length, max_tokens=limit).text
        assert cut == byte_tokenizer().decode(encode(text)[:limit]).removesuffix("\ufffd")


def test_stray_bytes_that_the_model_really_wrote_are_shown(scripted):
    stray = encode("ř")[0]
    assert both_ways(scripted(reciting([stray, *encode("a"), stray, EOS]))).text == "\ufffda\ufffd"


def test_a_stop_string_in_the_prompt_is_not_a_stop(scripted):
    assert scripted(reciting(encode("b"))).generate("a", stop=["a", "ab"], max_tokens=3).text == "bbb"


@pytest.mark.parametrize("seed", range(150))
def test_stop_strings_against_a_search_of_the_whole_text(scripted, seed):
    choose = random.Random(seed)
    pieces = ["t", "h", "e", " ", " the", "in", " 漢", "ř", "\n"]
    text = "".join(choose.choices(pieces, k=14))
    stops = ["".join(choose.choices("the in漢ř\n", k=choose.randint(1, 3))) for _ in range(choose.randint(0, 2))]
    stops.append(text[(start := choose.randrange(len(text))) : start + choose.randint(1, 6)] + choose.choice(["", "!"]))
    script = [*encode(text), EOS]
    flawed = [token if choose.random() < 0.7 else 50 for token in script]

    expected, decode = (text, script), byte_tokenizer().decode
    for count in range(len(script)):
        so_far = decode(script[:count])
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            expected = (so_far[: min(found)], script[:count])
            break
    result = both_ways(scripted(reciting(script), reciting(flawed)), stop=stops, draft_tokens=choose.choice(LENGTHS))
    assert (result.text, result.token_ids) == expected


@pytest.mark.parametrize("seed", range(50))
def test_a_sentencepiece_vocabulary_keeps_its_spaces_and_characters(seed):
    words = ["▁", "▁a", "b", "▁cd"]
    pieces = [*words, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    units = [[index] for index in range(len(words))] + [[len(words) + b for b in c.encode()] for c in "\nř漢🙂"]
    choose = random.Random(seed)
    prompt, output = ([t for unit in choose.choices(units, k=k) for t in unit] for k in (choose.randint(0, 3), 12))
    detokenizer = Detokenizer(tokenizer.decode, prompt)
    streamed = "".join(detokenizer.push(token) for token in output)
    assert tokenizer.decode(prompt) + streamed == tokenizer.decode(prompt + output)


def test_the_filter_agrees_with_searching_the_whole_text_for_every_stop_string():
    chance = random.Random(0)

    def word(longest):
        return "".join(chance.choices("abc", k=chance.randint(1, longest)))

    for _ in range(500):
        stops, text, shown = [word(6) for _ in range(chance.randint(1, 5))], "", ""
        found = StopFilter(stops)
        while not found.stopped_by and len(text) < 40:
            text += (piece := word(3))
            shown += found.push(piece)
            starts = [text.find(stop) for stop in stops if stop in text]
            open_ends = [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)]
            assert (bool(found.stopped_by), shown) == (bool(starts), text[: min(starts or open_ends, default=None)])


@pytest.mark.parametrize(
    ("stop", "text", "spelled"),
    [("<s>", "ab", "ab<s>"), ("b<s>c", "a", "ab<s>c"), ("s>cd", "ab", "ab<s>cd"), ("bc", "a", "ab<s>c")],
)
def test_a_stop_string_may_spell_a_special_token_or_skip_it(scripted, stop, text, spelled):
    with scripted(reciting(encode("ab<s>cde"))) as generator:
        chunks = list(generator.stream([5], stop=stop))
    assert "".join(chunk.text for chunk in chunks) == text
    assert [token for chunk in chunks for token in chunk.token_ids] == encode(spelled)
