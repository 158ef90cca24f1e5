"""Renders a chat template as transformers does, in a sandbox that also limits its time and its memory."""

import contextvars
import datetime
import functools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from ...errors import UserError

Message = dict[str, Any]

MAX_SECONDS = 3.0  # of processor time for one rendering, and a little more for each message
_SECONDS_PER_MESSAGE = 0.005
MAX_CHARACTERS = 200_000_000  # of a rendering, and of any text or list that a template builds
GENERATION_END = "MeshlmEndQzx"  # the marker that `mark_tags` puts after each {% generation %} block

_deadline: contextvars.ContextVar[float] = contextvars.ContextVar("deadline")
_SAFE_ATTRIBUTES: dict[tuple[type, str], bool] = {}


class TemplateRefused(UserError):
    """The template is not valid, or raised an error on this conversation."""


class JsonText(str):
    """Text that is JSON already, and that `tojson` writes as it is."""


class ChatTemplate:
    """A Jinja template with its variables other than the messages: special tokens, tools and options."""

    def __init__(self, source: str, variables: Mapping[str, Any]):
        self.source = source
        self._variables = {"tools": None, "documents": None, **variables}

    def render(self, messages: list[Message], add_generation_prompt: bool = False, mark_tags: bool = False) -> str:
        """Returns the messages as text. With `mark_tags`, GENERATION_END follows each {% generation %} block."""
        template = compile_template(self.source, mark_tags)
        _deadline.set(time.thread_time() + MAX_SECONDS + _SECONDS_PER_MESSAGE * len(messages))
        parts = []
        size = 0
        try:
            for part in template.generate(
                self._variables, messages=messages, add_generation_prompt=add_generation_prompt
            ):
                parts.append(part)
                size += len(part)
                if size > MAX_CHARACTERS:
                    _refuse_large_value()
        except UserError:
            raise
        except Exception as error:  # a template is a program, and can raise anything on input it does not expect
            raise TemplateRefused(f"the chat template refused the conversation: {error}") from error
        return "".join(parts)


def date_variables(date: str) -> dict[str, Any]:
    """Returns the variables with which a template takes `date`, in ISO form, for today, or none if it is empty."""
    return {"strftime_now": datetime.datetime.fromisoformat(date).strftime} if date else {}


@functools.lru_cache(maxsize=32)
def compile_template(source: str, mark_tags: bool = False) -> jinja2.Template:
    """Compiles a template with transformers' settings, and adds a check of the limits to its loops and assignments."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols])
    environment.extend(generation_end=GENERATION_END if mark_tags else "")
    environment.filters |= {"tojson": _tojson, "within_time": _within_time, "within_size": _within_size}
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    try:
        tree = environment.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filtered(loop.iter, "within_time")
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _filtered(assignment.node, "within_size")
        for block in list(tree.find_all(nodes.AssignBlock)):
            block.filter = _filtered(block.filter, "within_size")
        tree.set_environment(environment)
        template = environment.from_string(tree)
    except jinja2.TemplateSyntaxError as error:
        raise TemplateRefused(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from error
    template.globals = dict(template.globals)  # each rendering copies them, which is slow for Jinja's ChainMap
    return template


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with limits on time and memory.

    A template can only run for long in a loop or a macro, and a value can only grow fast in a product or an assignment.
    So those are the places that are checked.
    """

    intercepted_binops = frozenset({"*", "**"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):  # spares an exception
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Caches Jinja's answer, which depends only on the type, and takes a quarter of a rendering to find."""
        key = (type(obj), attr)
        if key not in _SAFE_ATTRIBUTES:
            _SAFE_ATTRIBUTES[key] = super().is_safe_attribute(obj, attr, value)
        return _SAFE_ATTRIBUTES[key]

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            if isinstance(left, int) and isinstance(right, int) and left.bit_length() * right > 2**16:
                _refuse_large_value()
        elif _size(left) * _size(right) > MAX_CHARACTERS and not (isinstance(left, int) and isinstance(right, int)):
            _refuse_large_value()
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:  # type: ignore[override]
        if isinstance(function, jinja2.runtime.Macro):
            _check_time()
            for argument in (*arguments, *named.values()):
                _within_size(None, argument)
        return super().call(context, function, *arguments, **named)


class _GenerationBlock(jinja2.ext.Extension):
    """The {% generation %} block, with which a template says what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_write"), [], [], body).set_lineno(line)

    def _write(self, caller: Callable[[], str]) -> str:
        return caller() + self.environment.generation_end  # type: ignore[attr-defined]


def _filtered(value: Any, name: str) -> nodes.Filter:
    """Returns the syntax tree of `value | name`."""
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno if value else 1)


@jinja2.pass_context  # so that Jinja does not run it while compiling
def _within_time(_: Any, items: Iterable[Any]) -> Iterator[Any]:
    for number, item in enumerate(items):
        if number % 64 == 0:
            _check_time()
        yield item


@jinja2.pass_context
def _within_size(_: Any, value: Any) -> Any:
    if isinstance(value, str | list | tuple) and _size(value) > MAX_CHARACTERS:
        _refuse_large_value()
    if isinstance(value, int) and value.bit_length() > 2**16:
        _refuse_large_value()
    return value


def _size(value: Any) -> int:
    """Returns about the bytes of a text or a list, and for a whole number that number."""
    if isinstance(value, int):
        return value
    if isinstance(value, str):
        return len(value)
    return 8 * len(value) if isinstance(value, list | tuple) else 0


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise UserError(f"the chat template ran for more than {MAX_SECONDS:g} seconds. Look for a loop without end.")


def _refuse_large_value() -> NoReturn:
    raise UserError(f"the chat template builds a value beyond the limit of {MAX_CHARACTERS:,} characters.")


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Writes JSON as transformers does. Jinja's filter escapes HTML and sorts keys, which no model was trained on."""
    if isinstance(value, JsonText):
        return str(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
