"""Recognises the form of a row, and brings every form to one of three: text, a conversation, or prompt and answers."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import UserError
from .bookkeeping import Used
from .columns import Columns, is_empty
from .conversations.messages import (
    holds_messages,
    is_trained,
    read_messages,
    read_structure,
    read_text,
    read_transcript,
)
from .tokenizer.chat_template import Message, common_length

Turns = str | list[Message]
_FORMS = "text; messages; prompt and completion; instruction and output; or chosen and rejected"
_VERDICTS = ("label", "kto_tag", "is_correct", "correct")  # columns that may say that an answer is a bad one
_BAD = ("false", "0", "0.0", "-1", "no", "bad", "wrong", "incorrect", "rejected")


@dataclasses.dataclass(frozen=True)
class Row:
    """Strings are used as they are, and messages go through the chat template; one row never has both.

    Without answers, `prompt` is the whole text or conversation. A pair's answers are chosen, then rejected.
    """

    prompt: Turns
    answers: tuple[Any, ...] = ()  # of the prompt's type
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] | None = None
    left_out: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # the columns that are bookkeeping

    @property
    def reason_to_drop(self) -> str | None:
        """Why the row has nothing to teach, if that is so."""
        if self.prompt == []:
            return "the conversation is empty"
        if not all(each.strip() if isinstance(each, str) else any(map(is_trained, each)) for each in self.answers):
            return "an answer is blank"
        return "the two answers are equal" if len(self.answers) == 2 and self.answers[0] == self.answers[1] else None


def parse_row(
    values: Mapping[str, Any], paired: bool, templated: bool, columns: Mapping[str, str], ignored: Collection[str] = ()
) -> Row:
    """`paired` asks for two answers. `templated` turns a plain-string prompt and its answers into messages."""
    stored = Columns(values, columns, ignored)
    row = read_row(stored, paired, templated)
    used = _used(row, stored)
    for column in _VERDICTS if used.answers and not paired else ():
        verdict = stored.stored(column)
        if str(verdict).strip().lower() in _BAD and not (isinstance(verdict, str) and verdict in used.answers):
            raise UserError(
                f"{column} is {verdict!r}, which marks the answer as a bad one, and it would be trained as a good one."
                f" Filter such rows out, or if it means something else, add --config.data.ignore_columns={column}."
            )
    return dataclasses.replace(row, left_out=stored.account(used))


def parse_prompt(
    values: Mapping[str, Any],
    templated: bool,
    columns: Mapping[str, str],
    ignored: Collection[str] = (),
    for_rewards: Collection[str] = (),
) -> Row:
    """Returns a row up to where its last answer would begin. It need not have one, and a reward may read any column."""
    stored = Columns(values, columns, ignored)
    if "chosen" in stored and "rejected" in stored:
        row = read_row(stored, paired=True, templated=templated)
    elif "messages" in stored and not isinstance(stored.peek("prompt"), list):
        row = _with_context(stored, _before_last_answer(read_messages(stored["messages"], "messages")), [], templated)
    elif (prompt := _prompt(stored, templated)) is not None:
        row = _with_context(stored, prompt, [], templated)
    elif "text" in stored and "completion" not in stored:
        row = Row(read_text(stored["text"], "text"))
    else:
        raise stored.unrecognised("a row needs a prompt, instruction, question, messages or text")
    if row.prompt == []:
        raise UserError("the conversation has no messages before its answer.")
    stored.set_aside("messages")
    stored.ignore(for_rewards)
    stored.account(_used(row, stored), prompt_only=True)
    return dataclasses.replace(row, answers=())


def read_row(stored: Columns, paired: bool, templated: bool) -> Row:
    """Returns the row in the form that its columns have, without asking what became of the others."""
    is_pair = stored.has_column("chosen") and stored.has_column("rejected")
    is_pair &= paired or "chosen" in stored  # a table may hold rows of several forms
    if paired and not is_pair:
        raise stored.unrecognised("a preference objective needs the columns chosen and rejected")
    has_prompt = any(name in stored for name in ("prompt", "instruction")) or not is_empty(stored.peek("input"))
    has_answer = not is_empty(stored.peek("completion")) if is_pair else stored.has_column("completion")

    prompt: Turns | None
    if not is_pair and "messages" in stored and not ("prompt" in stored and "completion" in stored):
        prompt = read_messages(stored["messages"], "messages")
        unanswered = "completion" in stored and prompt and prompt[-1]["role"] != "assistant"
        answers = [_turns(stored, "completion")] if unanswered else []
    elif has_prompt and has_answer and not paired:
        prompt, answers = _prompt(stored, templated), [_turns(stored, "completion")]
        stored.set_aside("chosen", "rejected")
    elif is_pair:
        prompt, answers, has_own_prompt = _pair(stored, templated)
        templated &= has_own_prompt  # the common beginning of two strings may stop in the middle of an answer
        answers = answers if paired else answers[:1]
        stored.set_aside("completion", "messages")
    elif "text" in stored:
        return Row(read_text(stored["text"], "text"))
    else:
        raise stored.unrecognised(f"a row needs {_FORMS}")
    assert prompt is not None
    return _with_context(stored, prompt, answers, templated)


def _used(row: Row, stored: Columns) -> Used:
    if isinstance(row.prompt, str):
        return Used(context=row.prompt, answers=row.answers)
    messages = row.prompt + [message for answer in row.answers for message in answer]
    first = len(row.prompt) if row.answers else 0
    answers = [message for message in messages[first:] if message["role"] == "assistant"]
    context = messages[:first] + [message for message in messages[first:] if message["role"] != "assistant"]
    said = [message.get(part, "") for message in answers for part in ("content", "reasoning_content", "tool_calls")]
    is_conversation = any(isinstance(stored.peek(name), list | str) for name in ("messages", "chosen"))
    return Used([message["content"] for message in context], said, is_conversation)


def _with_context(stored: Columns, prompt: Turns, answers: list[Turns], templated: bool) -> Row:
    """Returns the row with its system text, history and tools."""
    history = _history(stored)
    if not (templated or history) and all(isinstance(part, str) for part in (prompt, *answers)):
        system = read_text(stored.get("system", ""), "system")
        # An instruction, unlike a prompt, is not written to run straight on into its answer.
        gap = "\n\n" if "prompt" not in stored and _prompt(stored, templated) else ""
        return Row((f"{system}\n\n" if system else "") + f"{prompt}{gap}", tuple(answers))
    messages = history + _as_messages(prompt, "user")
    if not messages and answers:
        raise UserError("the conversation has no messages before its answer.")
    if messages and messages[0]["role"] != "system" and (system := read_text(stored.get("system", ""), "system")):
        messages = [{"role": "system", "content": system}, *messages]
    tools = [
        read_structure(each, "each tool", dict) for each in read_structure(stored.get("tools"), "tools", list) or []
    ]
    tools = [each for each in tools if each]
    if stored.stored("tools") is None:  # OpenAI's older `functions` lack the wrapper
        tools = [each if "function" in each else {"type": "function", "function": each} for each in tools]
    variables = read_structure(stored.get("chat_template_kwargs"), "chat_template_kwargs", dict)
    return Row(messages, tuple(_as_messages(answer or "", "assistant") for answer in answers), tools or None, variables)


def _prompt(stored: Columns, templated: bool) -> Turns | None:
    if "prompt" in stored or ("instruction" not in stored and isinstance(stored.peek("input"), list)):
        prompt = _turns(stored, "prompt" if "prompt" in stored else "input")
        transcript = read_transcript(prompt) if templated and isinstance(prompt, str) else None
        return transcript[:-1] if transcript and transcript[-1] == {"role": "assistant", "content": ""} else prompt
    parts = [read_text(stored[name], name) for name in ("instruction", "input") if name in stored]
    if "instruction" not in stored and not "".join(parts).strip():
        return None
    return "\n\n".join(part for part in parts if part.strip())


def _pair(stored: Columns, templated: bool) -> tuple[Turns, list[Turns], bool]:
    """Returns the prompt, the two answers, and whether the prompt is more than the answers' common beginning."""
    chosen, rejected = _turns(stored, "chosen"), _turns(stored, "rejected")
    if templated and isinstance(chosen, str) and isinstance(rejected, str):
        first, second = read_transcript(chosen), read_transcript(rejected)
        chosen, rejected = (first, second) if first and second else (chosen, rejected)
    has_turns = holds_messages(stored.peek("prompt"))
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen and rejected:
        prompt = _turns(stored, "prompt") if has_turns else None
        if isinstance(prompt, list) and chosen[: len(prompt)] == prompt == rejected[: len(prompt)]:
            return prompt, [chosen[len(prompt) :], rejected[len(prompt) :]], True
        if prompt is None and chosen[0]["role"] != "assistant":  # whole conversations
            if not (shared := _common_beginning(chosen, rejected)):
                raise UserError("chosen and rejected are conversations that do not begin with the same prompt.")
            return chosen[:shared], [chosen[shared:], rejected[shared:]], True
    if "messages" in stored and not has_turns:
        return _before_last_answer(read_messages(stored["messages"], "messages")), [chosen, rejected], True
    if (prompt := _prompt(stored, templated)) is not None:
        return prompt, [chosen, rejected], True

    shared = _common_beginning(chosen, rejected) if type(chosen) is type(rejected) and chosen and rejected else 0
    if not shared and chosen and rejected:
        need = "the pair has no prompt column, and its answers have no common beginning"
        raise stored.unrecognised(need, wanted=["prompt", "instruction"])
    return chosen[:shared] if shared else "", [chosen[shared:], rejected[shared:]], False


def _common_beginning(chosen: Any, rejected: Any) -> int:
    """Returns its length, such that neither answer is empty and a word keeps the space before it."""
    shared, shortest = common_length(chosen, rejected), min(len(chosen), len(rejected))
    return shared - 1 if shared and (shared == shortest or chosen[shared - 1] == " ") else shared


def _before_last_answer(messages: list[Message]) -> list[Message]:
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages


def _as_messages(turns: Turns, role: str) -> list[Message]:
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def _turns(stored: Columns, name: str) -> Turns:
    value = stored.get(name, "")
    if holds_messages(value):
        return read_messages([value] if isinstance(value, dict) else value, name)
    return read_text(value, name)


def _history(stored: Columns) -> list[Message]:
    """Returns Alpaca's earlier turns, which are [question, answer] lists."""
    messages = []
    for turn in read_structure(stored.get("history"), "history", list) or []:
        if not isinstance(turn, list) or len(turn) != 2:
            raise UserError(f"history must be a list of [question, answer] lists, but holds {str(turn)[:60]}.")
        for role, content in zip(("user", "assistant"), turn, strict=True):
            messages.append({"role": role, "content": read_text(content, "history")})
    return messages
