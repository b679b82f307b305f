"""Reasoning apart from the answer, and constraints that wait for its end."""

import pytest

from support import HELLO, MARKED_TEMPLATE, encode

SCHEMA = {"type": "object", "properties": {"high": {"type": "boolean"}}, "required": ["high"]}
# The opener, the closer, and those of them that are special tokens.
FORMATS = {
    "qwen": ("<think>\n", "\n</think>\n\n", ()),
    "qwen, special": ("<think>", "</think>", ("<think>", "</think>")),
    "mistral": ("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]")),
    "gemma": ("<|channel>thought\n", "\n<channel|>", ("<|channel>", "<channel|>")),
}
THOUGHT = "The moon < the sun.\n\n{So} [yes]"


@pytest.fixture(params=[(name, opened) for name in FORMATS for opened in (False, True)], ids=str)
def thinking(request, speaking):
    """Opens a generator that reasons and then gives `answer`. Its template may open the reasoning for it."""
    name, opened = request.param
    opener, closer, special = FORMATS[name]
    template = MARKED_TEMPLATE.replace("§", f"§{{{{ {opener!r} }}}}") if opened else MARKED_TEMPLATE

    def open_generator(answer):
        return speaking(f"{opener}{THOUGHT}{closer}{answer}", template, special)

    open_generator.opened = opened
    return open_generator


def test_the_reasoning_comes_apart_whole_and_streamed_and_changes_no_token(thinking):
    generator = thinking("High </thin")
    together = generator.generate(HELLO)
    apart = generator.generate(HELLO, separate_reasoning=True)
    assert (apart.reasoning, apart.text, apart.token_ids) == (THOUGHT, "High </thin", together.token_ids)
    assert together.reasoning == "" and THOUGHT in together.text and together.text.encode()
    assert 0 <= apart.stats.new_tokens - apart.stats.reasoning_tokens - len(encode(apart.text)) - 1 <= 2  # blank lines
    chunks = list(generator.stream(HELLO, separate_reasoning=True, speculate="off"))
    assert "".join(chunk.reasoning for chunk in chunks) == THOUGHT and sum(bool(c.reasoning) for c in chunks) > 15
    assert "".join(chunk.text for chunk in chunks) == apart.text


def test_reasoning_that_is_cut_short_is_no_answer(thinking):
    result = thinking("High").generate(HELLO, separate_reasoning=True, stop="sun")
    assert (result.reasoning, result.text) == ("The moon < the", "")


@pytest.mark.parametrize(
    ("options", "answer"),
    [({"json_schema": SCHEMA}, '{"high": true}'), ({"regex": r"\d+ m"}, "12 m"), ({"choices": ["no", "yes"]}, "yes")],
    ids=["schema", "regex", "choices"],
)
def test_a_constraint_holds_from_the_end_of_the_reasoning(thinking, options, answer):
    generator = thinking(f"{answer}, I think.")
    apart = generator.generate(HELLO, separate_reasoning=True, **options)
    assert (apart.reasoning, apart.text, apart.finish_reason) == (THOUGHT, answer, "stop")
    assert apart.token_ids == generator.generate(HELLO, separate_reasoning=True, speculate="off", **options).token_ids

    # Unless the reasoning is asked for, the text alone must conform, and the model may not start to reason.
    unasked = generator.generate(HELLO, max_tokens=80, **options)
    if thinking.opened:
        assert (unasked.reasoning, unasked.text) == ("", answer)
    else:
        assert unasked.stats.reasoning_tokens == 0 and unasked.text[0] in "{0123456789ny"


@pytest.mark.parametrize("answer", ["", " \n", " No <think>here</think>", "<thin", "[1]"])
def test_an_answer_without_reasoning_is_left_as_it_is(speaking, answer):
    result = speaking(answer).generate(HELLO, separate_reasoning=True)
    assert (result.reasoning, result.text, result.stats.reasoning_tokens) == ("", answer, 0)


@pytest.mark.parametrize(("begun", "reasoning"), [("<think>It is §", "late."), ("<think></think>§", ""), ("§", "")])
def test_a_continued_message_may_be_within_its_reasoning(speaking, begun, reasoning):
    messages = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": begun}]
    result = speaking("late.</think>Go.").generate(messages, continue_final_message=True, separate_reasoning=True)
    assert (result.reasoning, result.text) == (reasoning, "Go." if reasoning else "late.</think>Go.")
