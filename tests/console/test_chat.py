"""`chat` through pipes and on a real pseudo-terminal, and the progress of a long prompt."""

import io
import itertools
import json
import os
import re
import select
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from foredraft import ForedraftError, Generator
from foredraft.console import prefill
from foredraft.console.chat import commands, conversation
from foredraft.runtime.images import decoding, parts, reader
from support import ScriptedBackend, invoke, pipeline
from vision import picture

ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
ANSWERED = "-token prompt in"
# The command, with what it asks of the model noted in the file that is named first.
RECORDING = """
import fcntl, json, signal, sys, termios
from foredraft import Generator, cli
fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # so that Ctrl-C is a signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # which a job in the background inherits as ignored
record, stream = open(sys.argv.pop(1), "w"), Generator.stream
def recording(self, messages, **options):
    print(json.dumps(messages[-1]["content"]), file=record, flush=True)
    return stream(self, messages, **options)
Generator.stream = recording
"""
SLOW_PASSES = """
import time
from foredraft.runtime.scheduling import dispatcher
step = dispatcher.step
dispatcher.step = lambda *arguments: (time.sleep(0.5), step(*arguments))
"""


class Terminal:
    def __init__(self, descriptor, process, record):
        self._descriptor, self.process, self._record = descriptor, process, record
        self.shown = ""
        self._seen = 0

    def expect(self, text):
        deadline = time.monotonic() + 60
        while (place := self.shown.find(text, self._seen)) < 0:
            assert select.select([self._descriptor], [], [], max(deadline - time.monotonic(), 0))[0], self.shown
            self.shown += os.read(self._descriptor, 4096).decode(errors="replace")
        self._seen = place + len(text)

    def press(self, keys):
        os.write(self._descriptor, keys.encode())

    def type(self, keys, then=ANSWERED):
        """At the next prompt, which the editor draws once it has the keyboard."""
        self.expect("\x1b[?7l")
        self.press(keys)
        self.expect(then)

    @property
    def asked(self):
        return [json.loads(line) for line in self._record.read_text().splitlines()]


@pytest.fixture
def chatting(bundles, tmp_path):
    pty = pytest.importorskip("pty")

    @contextmanager
    def start(prelude="", **streams):
        ours, theirs = pty.openpty()
        (home := tmp_path / "home").mkdir()
        command = [sys.executable, "-c", f"{RECORDING}{prelude}\ncli.main()", tmp_path / "asked", "chat"]
        command += [bundles["fp32"], "--max-tokens", "2", "--threads", "1"]
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "HOME": str(home), "COLUMNS": "100"}
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs} | streams
        with subprocess.Popen(command, env=environment, cwd=home, start_new_session=True, **streams) as process:
            try:
                yield Terminal(ours, process, tmp_path / "asked")
            finally:
                process.kill()
                os.close(ours)
                os.close(theirs)
        assert list(home.iterdir()) == []  # no history

    return start


@pytest.fixture
def asked(monkeypatch):
    """Each chat that reaches the model."""
    chats, stream = [], Generator.stream
    monkeypatch.setattr(
        Generator, "stream", lambda self, chat, **given: chats.append(chat) or stream(self, chat, **given)
    )
    return chats


def test_the_editor_has_history_pasting_and_new_lines(chatting):
    with chatting() as terminal:
        terminal.type("first\r")
        terminal.type("\x1b[200~\r\n    if a:\r\n\r\n/clear\r\n\x1b[201~\r")
        terminal.type("a\x1b\rb\\\rc\r")
        terminal.type("discarded\x03", then="\x1b[?2004l")
        terminal.type("/help\r", then="Ctrl-D  ")
        terminal.type("/claer\r", then="Did you mean /clear?")
        terminal.type("/etc/hosts is?\r")
        terminal.expect("\x1b[?7l")
        terminal.press("\x12firs")
        terminal.expect("`")
        terminal.press("\r\r")
        terminal.expect(ANSWERED)
        terminal.type("\x1b[A", then="first")
        terminal.press(" again\r")
        terminal.expect(ANSWERED)
        terminal.type("\x04", then="\x1b[?2004l")
        assert terminal.process.wait(60) == 0
        assert terminal.asked == ["first", "    if a:\n\n/clear", "a\nb\nc", "/etc/hosts is?", "first", "first again"]
        assert "Alt-Enter" in terminal.shown and "/image" not in terminal.shown and "Reading" not in terminal.shown


def test_a_long_prompt_shows_progress_and_can_be_stopped(chatting):
    """Its answers go to a pipe, which gets nothing of the editor or the bar."""
    with chatting(SLOW_PASSES, stdout=subprocess.PIPE) as terminal:
        terminal.type("x" * 330 + "\r", then="Reading the prompt")
        terminal.press("\x03")
        terminal.expect("\x1b[?25h")  # the cursor is back
        terminal.expect("[stopped")
        terminal.type("short\r", then="\x1b[?2004l")
        terminal.expect("\x1b[?2004h")
        terminal.press("\x1b[200~pasted during\nan answer\x1b[201~\r")
        terminal.expect(ANSWERED)
        terminal.expect(ANSWERED)
        terminal.type("/exit\r", then="\x1b[?2004l")
        assert terminal.process.wait(60) == 0 and terminal.asked[1:] == ["short", "pasted during\nan answer"]
        assert not re.search(rb"\x1b\[|> |Reading", terminal.process.stdout.read())


def test_without_the_editor_a_terminal_still_chats(chatting):
    with chatting("sys.modules['prompt_toolkit'] = None") as terminal:
        terminal.expect('pip install ".[chat]"')
        terminal.expect("> ")
        terminal.press("Hello\r")
        terminal.expect(ANSWERED)
        terminal.expect("> ")
        terminal.press("\x04")
        assert terminal.process.wait(60) == 0 and terminal.asked == ["Hello"]


def test_a_real_pipe_ends_with_status_1_after_a_refused_line_and_loads_no_editor(bundles):
    command = [sys.executable, "-X", "importtime", "-m", "foredraft", "chat", bundles["fp32"], "--max-tokens", "2"]
    done = subprocess.run(command, input="x" * 400 + "\nHello\n", capture_output=True, encoding="utf-8")
    assert done.returncode == 1 and "context of 384" in done.stderr and ANSWERED in done.stderr
    assert "Traceback" not in done.stderr and "prompt_toolkit" not in done.stderr and "click" in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "/etc/hosts is what?",
        "/etc/hosts",
        "/tmp is full",
        "/no_think",
        "/edit this",
        "/images has a.png in it",
        "/",
        "//",
    ],
)
def test_text_with_a_slash_is_a_message(text):
    assert commands.parse(text) is None


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("/hlep", "Did you mean /help"),
        ("/EXIT", "Did you mean /exit"),
        ("/reset", "/help lists them"),
        ("/?", "/help lists them"),
        ("/img 'my photo.JPG'", "Did you mean /image"),
        ("/clear all", "stands alone"),
        ("/image", "needs a file"),
    ],
)
def test_a_mistyped_command_is_refused(text, remedy):
    with pytest.raises(ForedraftError, match=remedy):
        commands.parse(text)


def test_a_long_chat_drops_its_oldest_turns_and_keeps_its_system_message(bundles, asked):
    lines = [f"{number:02} {'x' * 30}" for number in range(16)]
    typed = "\n".join([*lines[:-1], "y" * 400, "/hlep", lines[-1]])
    said = invoke("chat", bundles["fp32"], "--system", "s", "--max-tokens", 6, input=typed, status=1).stderr
    assert said.count(ANSWERED) == 16 and said.count("Error") == 2 and "cut off" not in said
    del asked[-2]  # the one that is too long by itself, for which nothing may be dropped
    for number, (system, *turns) in enumerate(asked):
        questions = [message["content"] for message in turns[::2]]
        assert system["content"] == "s" and questions == lines[number + 1 - len(questions) : number + 1]
    drops = [(len(before) + 2 - len(after)) // 2 for before, after in itertools.pairwise(asked)]
    told = [int(count or 1) for count in re.findall(r"context is full: dropped the oldest (\d+)? ?turn", said)]
    assert told == [count for count in drops if count] != [] and len(asked[-1]) > 4


def test_an_answer_that_the_context_cuts_off_says_so(bundles):
    flags = [bundles["fp32"], "--context", 60, "--ignore-eos"]
    assert invoke("chat", *flags, input="Hi\nMore\n").stderr.count("end of the context of 60") == 2
    assert "end of the context of 60" in invoke("run", *flags, "Hi").stderr
    assert "cut off" not in invoke("run", *flags, "Hi", "--max-tokens", 5).stderr


@pytest.mark.parametrize(("module", "limit", "most"), [(parts, "MOST_IMAGES", 2), (reader, "MOST_PIXELS_IN_ALL", 4000)])
def test_limits_on_images_do_not_end_a_chat(vision_bundles, tmp_path, monkeypatch, asked, module, limit, most):
    bundle = vision_bundles("smolvlm")
    monkeypatch.setattr(module, limit, most)
    decoded, upright = [], decoding.upright
    monkeypatch.setattr(decoding, "upright", lambda *arguments: decoded.append(1) or upright(*arguments))
    picture(50, 37).save(tmp_path / "a.png")
    said = invoke("chat", bundle, "--max-tokens", 1, input=f"/image {tmp_path / 'a.png'}\nWhat?\n" * 4).stderr
    assert [len(chat) for chat in asked] == [1, 3, 3, 3] and said.count("dropped the oldest turn") == 2
    assert len(decoded) == 1


def test_one_image_too_many_is_refused_as_it_is_attached(vision_bundles, tmp_path, monkeypatch, asked):
    monkeypatch.setattr(conversation, "MOST_IMAGES", 2)
    picture(50, 37).save(tmp_path / "a.png")
    typed = f"/image {tmp_path / 'a.png'}\n" * 3 + "What?"
    assert (
        "Send these first" in invoke("chat", vision_bundles("smolvlm"), "--max-tokens", 1, input=typed, status=1).stderr
    )
    assert [part["type"] for part in asked[0][0]["content"]] == ["image", "image", "text"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_the_prefills_own_and_is_over_before_decoding(speaking, monkeypatch, is_terminal):
    generator, forward, watched = speaking("one two"), ScriptedBackend.forward, []
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(prefill, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(prefill, "_REFRESH_SECONDS", 0.005)

    def slowly(self, passes):
        time.sleep(0.05)
        watched.append(any("_watch" in thread.name for thread in threading.enumerate()))
        return forward(self, passes)

    monkeypatch.setattr(ScriptedBackend, "forward", slowly)
    chunks = generator.stream([{"role": "user", "content": "x" * 400}], speculate="off")
    *_, last = prefill.with_prefill_progress(pipeline(generator), chunks)
    shown = {tuple(map(int, pair)) for pair in re.findall(r"(\d+)/(\d+) tokens", ESCAPE.sub("", screen.getvalue()))}
    steps = last.stats.target_steps
    assert steps > 3 and watched == [is_terminal] * (len(watched) - steps) + [False] * steps
    widest, total = pipeline(generator).limits.widest_prefill, last.stats.prompt_tokens
    assert shown <= {(cached, total) for cached in range(0, total, widest)}
    assert len(shown) > 2 if is_terminal else screen.getvalue() == ""
