"""A chat in the terminal."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Collection

from ..errors import UserError
from ..runtime import deferred_interrupt
from .engine.request import Backend, RequestOutput, Sampling, text_format
from .prompts import encode_chat

# A terminal would obey these: they move the cursor, retitle the window or write to the clipboard.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def converse(backend: Backend, system: str | None = None, adapters: Collection[str] = ()) -> None:
    """Answers each line that is typed. `adapters` are the names that /model takes."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    # A model without a chat template fails here, before anything is typed.
    if not adapters:  # with adapters, a base that has no template is no mistake
        encode_chat(backend.tokenizer, [*opening, {"role": "user", "content": "Hello"}])
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
    print("/reset starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    if adapters:
        print(f"/model NAME starts again with an adapter ({', '.join(adapters)}), and /model alone with none.")
    history = opening
    sampling = backend.defaults
    while (line := _read_line()) is not None and line != "/exit":
        command, _, name = line.partition(" ")
        if line == "/reset":
            history = opening
            print("[The conversation starts again.]")
        elif adapters and command == "/model":
            name = name.strip()
            if name and name not in adapters:
                print(f"[There is no such adapter. There are {', '.join(adapters)}.]")
                continue
            history = opening
            sampling = dataclasses.replace(backend.defaults, adapter=name)
            print(f"[The conversation starts again, with {name or 'no adapter'}.]")
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                prompt = encode_chat(text_format(backend, sampling.adapter).tokenizer, messages)
                if len(prompt) >= backend.max_length:
                    raise UserError(
                        f"The conversation would have {len(prompt)} tokens, and with its answer it may have"
                        f" {backend.max_length}. Write less, or /reset."
                    )
                history = [*messages, {"role": "assistant", "content": _answer(backend, prompt, sampling)}]
            except UserError as error:
                print(f"[{error}]")


def _read_line() -> str | None:
    """Returns the next line that is typed, or None at the end of the input."""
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
    """Prints the answer as it is generated, and returns its text. Ctrl-C ends it early."""
    result = RequestOutput(backend.add(prompt, sampling))
    with deferred_interrupt() as interrupted:  # Ctrl-C within a step would leave the back end half changed
        while not result.finish_reason and not interrupted.is_set():
            for output in backend.step():
                result.extend(output)
                print(_CONTROL_CHARACTERS.sub("", output.text), end="", flush=True)
        backend.abort(result.id)
    print()
    if not result.finish_reason:
        print("[Stopped.]")
    elif result.finish_reason == "length":
        is_full = len(prompt) + len(result.token_ids) >= backend.max_length
        print("[The conversation is full: /reset starts again.]" if is_full else "[Cut at sampling.max_tokens.]")
    return result.text
