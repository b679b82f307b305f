"""Which of a chat's messages are dropped when the context is full."""

import numpy as np
import pytest

from foredraft import ContextError
from foredraft.runtime.text.truncation import truncated

CONTEXT = 2000


def tokens(messages):
    return sum(len(message["content"]) for message in messages) // 4


def count(messages):
    if tokens(messages) > 5 * CONTEXT:
        raise ContextError("Too long to count.")
    return tokens(messages)


def growing_chat(seed, turns, most_rounds):
    """Each prompt that a client sends."""
    random, chat = np.random.default_rng(seed), []

    def add(role):
        chat.append({"role": role, "content": f"{len(chat)}".ljust(random.integers(20, 200))})

    add("system")
    for _ in range(turns):
        add("user")
        yield list(chat)
        for _ in range(random.integers(most_rounds + 1)):
            for role in ("assistant", "tool", "tool"):
                add(role)
            yield list(chat)
        add("assistant")


@pytest.mark.parametrize(("turns", "most_rounds"), [(250, 0), (60, 3), (3, 90)])
def test_what_is_kept_fits_is_whole_and_mostly_begins_as_the_last_prompt_did(turns, most_rounds):
    last, restarts, cut = [], 0, 0
    for chat in growing_chat(0, turns, most_rounds):
        kept = truncated(chat, count, CONTEXT, None)
        question = [message for message in chat if message["role"] == "user"][-1]
        assert count(kept) <= 0.75 * CONTEXT and (kept == chat) == (tokens(chat) <= 0.75 * CONTEXT)
        assert (kept[0], kept[1]["role"], kept[-1]) == (chat[0], "user", chat[-1]) and question in kept
        assert kept[2:] == chat[len(chat) - len(kept) + 2 :] and "tool" not in [each["role"] for each in kept[2:3]]
        if kept != chat:
            assert count(kept) > 0.35 * CONTEXT or kept[1] is question  # less a step, and the longest turn
            cut += 1
            restarts += kept[: len(last)] != last
        last = kept
    assert cut > 20 and restarts < 0.45 * cut


def test_a_short_answer_needs_less_room_and_a_question_is_never_dropped():
    chat = [{"role": role, "content": "x" * 2600} for role in ("user", "assistant", "user")]
    assert truncated(chat, count, CONTEXT, 50) == chat
    assert truncated(chat, count, CONTEXT, 51) == chat[2:]
    assert truncated(chat, count, 100, None) == chat[2:]
