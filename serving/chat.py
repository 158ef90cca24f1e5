"""A chat in the terminal."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Collection

from ..errors import UserError
from ..runtime import deferred_interrupt
from .engine.request import Backend, Sampling, Update, text_format
from .prompts import encode_chat

# A terminal would obey these: they move the cursor, retitle the window or write to the clipboard.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def converse(backend: Backend, system: str | None = None, adapters: Collection[str] = ()) -> None:
    """Answers each line that is typed. `adapters` are the names that /model takes."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    if not adapters:  # fail before anything is typed; a base without a template may have adapters with one
        encode_chat(backend.tokenizer, [*opening, {"role": "user", "content": "Hello"}])
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
    print("/reset starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    if adapters:
        print(f"/model NAME starts again with an adapter ({', '.join(adapters)}), and /model alone with none.")
    history, sampling = opening, backend.defaults
    while (line := _read()) is not None and line != "/exit":
        command, _, name = line.partition(" ")
        if line == "/reset":
            history = opening
            print("[The conversation starts again.]")
        elif adapters and command == "/model":
            if (name := name.strip()) and name not in adapters:
                print(f"[There is no such adapter. There are {', '.join(adapters)}.]")
                continue
            history, sampling = opening, dataclasses.replace(backend.defaults, adapter=name)
            print(f"[The conversation starts again, with {name or 'no adapter'}.]")
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                prompt = encode_chat(text_format(backend, sampling.adapter).tokenizer, asked)
                if len(prompt) >= backend.max_length:
                    raise UserError(
                        f"The conversation would have {len(prompt)} tokens, and with its answer it may have"
                        f" {backend.max_length}. Write less, or /reset."
                    )
                history = [*asked, {"role": "assistant", "content": _answer(backend, prompt, sampling)}]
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


def _answer(backend: Backend, prompt: list[int], sampling: Sampling) -> str:
    whole = Update(backend.add(prompt, sampling))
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
