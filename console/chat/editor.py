"""Typing messages in a line editor. The only module that imports prompt_toolkit."""

import sys
from collections.abc import Generator

from prompt_toolkit import PromptSession
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

KEYS = {
    "Alt-Enter": "Start a new line. So does \\ and then Enter",
    "Up, Down": "Bring back an earlier message. Ctrl-R searches them",
}


def edited_messages() -> Generator[str, None, None]:
    """Yields each message that is typed in the editor, until Ctrl-D.

    What people type is private, so the history is never written to a file.
    """
    output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    session: PromptSession[str] = PromptSession(
        "> ", history=InMemoryHistory(), key_bindings=_bindings(), output=output
    )
    try:
        while True:
            try:
                message = session.prompt()
            except KeyboardInterrupt:  # Ctrl-C discards what was typed, as in a shell
                continue
            except EOFError:
                return
            output.enable_bracketed_paste()  # so that lines which are pasted during the answer stay together too
            output.flush()
            yield message
    finally:
        output.disable_bracketed_paste()
        output.flush()


def _bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def send_or_continue(event: KeyPressEvent) -> None:
        """Sends the message or, after a backslash, starts a new line, since some terminals intercept Alt-Enter."""
        buffer = event.current_buffer
        if buffer.document.char_before_cursor == "\\":
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    return bindings
