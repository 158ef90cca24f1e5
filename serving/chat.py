"""A chat in the terminal."""

import contextlib
import re
import sys

from ..errors import UserError
from ..runtime import deferred_interrupt
from .prompts import encode_chat
from .request import Backend, Update

# A terminal would obey these: they move the cursor, retitle the window or write to the clipboard.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def converse(backend: Backend, system: str | None = None) -> None:
    opening = [] if system is None else [{"role": "system", "content": system}]
    encode_chat(backend.tokenizer, [*opening, {"role": "user", "content": "Hello"}])  # fail before anything is typed
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
    print("/reset starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    history = opening
    while (line := _read()) not in (None, "/exit"):
        if line == "/reset":
            history = opening
            print("[The conversation starts again.]")
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                prompt = encode_chat(backend.tokenizer, asked)
                if len(prompt) >= backend.max_length:
                    raise UserError(
                        f"The conversation would have {len(prompt)} tokens, and with its answer it may have"
                        f" {backend.max_length}. Write less, or /reset."
                    )
                history = [*asked, {"role": "assistant", "content": _answer(backend, prompt)}]
            except UserError as error:
                print(f"[{error}]")


def _read() -> str | None:
    """None at the end of the input."""
    try:
        line = input("\n> ")
        line.encode()
    except EOFError:
        print()
        return None
    except UnicodeError:
        print("[That is not valid text in this terminal's encoding.]")
        return ""
    return line.strip()


def _answer(backend: Backend, prompt: list[int]) -> str:
    whole = Update(backend.add(prompt, backend.defaults))
    with deferred_interrupt() as interrupted:  # in the middle of a step it would leave the back end half changed
        while not whole.finish_reason and not interrupted.is_set():
            for update in backend.step():
                whole.extend(update)
                print(_CONTROLS.sub("", update.text), end="", flush=True)
        backend.abort(whole.id)
    print()
    if not whole.finish_reason:
        print("[Stopped.]")
    elif whole.finish_reason == "length":
        full = len(prompt) + len(whole.token_ids) >= backend.max_length
        print("[The conversation is full: /reset starts again.]" if full else "[Cut at sampling.max_tokens.]")
    return whole.text
