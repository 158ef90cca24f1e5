"""Finds the final answer in a text, and compares it with the right one.

Plain numbers and words are compared here, and all other mathematics by math-verify. A model may write anything, so
every pattern is written to take time in proportion to the text's length.
"""

import functools
import re
from fractions import Fraction
from typing import NamedTuple

from .math_judge import MathJudge

MAX_ANSWER_LENGTH = 1000  # characters; a longer one is right only if it is the expected text itself

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+|/[1-9]\d*)?(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?{_DIGITS}", re.ASCII)
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)
# GSM8K's "#### answer". Unless such a line is the last or holds only a number, it is a Markdown heading.
_HASHES = re.compile(r"(?<!#)#{4,}+([^\n]{1,1000}+(?=\s*+\Z)|[-$\d.,/ ]++(?=\n))")
_BRACES = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*+\{)|\\boxed\s++(?P<bare>[^\s${}]++)|\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|and|or|\\[() ,]|\\q?quad|\\text\{\s*+(?:and|or)\s*+\})*+")
# A dollar sign may also be money. It opens mathematics that has a command in it, or no space at either end.
_MATH_OR_WORD = re.compile(
    r"\$\$([^$]++)\$\$|\$((?=[^$\n]*\\)[^$\n]++|[^\s$][^$\n]*+(?<!\s))\$(?!\d)"
    r"|\\\(((?:(?!\\[()]).)++)\\\)|\\\[((?:(?!\\[\[\]]).)++)\\\]|(\S[^\s$]*+)",
    re.DOTALL,
)
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}")
_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}+(?=[.,:;!?]?(?!\S))")
_WORDS_ONLY = re.compile(r"(?:[^\W\d_]|[\s'.,]|(?<=\w\w)-(?=\w\w))+")
_UNIT = re.compile(
    r"(?<=[\d}a-z])(?:(?:\s|\\[ ,;])*\\(?:text|mathrm|mbox)\s*\{(?!\s*[ei]\s*\})([^{}\d]*)\}(?:\^\{?\d\}?)?"
    r"|(?<=[\d}])(?: (?!sqrt)([a-z]{3,}(?: [a-z]+)*|[mg]|in)| ?(km|cm|mm|kg|ft|lb|oz|ml|mph|[\u4e00-\u9fff]+)))\Z"
)
_NUMERAL_WITH_BASE = re.compile(r"[\dA-F.]+_\{?(\d+)\}?")
_HEDGE = re.compile(r"\b(?:or|not|than|least|most)\b")
_MAGNITUDE = re.compile(r"\b(?:hundred|thousand|[mb]illion|trillion|dozen)|[百千万萬亿億]")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?:(?: |\\,)\d{3})+")
_SPELLINGS = {"\u2212": "-", "{,}": ",", "\\!": "", "\\$": "$", "€": "$", "£": "$", "°": "^\\circ", "π": "\\pi "}

_judge = MathJudge()


def is_right(completion: str, solution: str) -> bool:
    """Returns whether the completion's final answer is the solution's. What it wrote while reasoning is no answer."""
    solution = _respelled(solution.rpartition("</think>")[2])
    completion = _respelled(completion.rpartition("</think>")[2])
    if "<think>" in completion:  # it was cut off while reasoning
        return False
    expected = explicit_answer(solution)
    expected = _trimmed(solution if expected is None else expected)

    given = explicit_answer(completion)
    if given is not None:
        given = _trimmed(given)
        return _equal(expected, given) or _equal(expected, _only_value(given))

    # Without an explicit answer, the completion is either a bare formula, or a text whose last value counts.
    text = _trimmed(completion)
    if _as_text(text) == _as_text(expected) != "":
        return True
    is_formula = not _is_prose(text) and (not _NUMBER.fullmatch(expected) or "\\" in text or "^" in text)
    return _equal(expected, text if is_formula else _last_value(text))


def explicit_answer(text: str) -> str | None:
    """Returns the last answer in <answer> tags, after #### or in \\boxed{}. Of nested ones, the inner counts."""
    for pattern in (_ANSWER_TAG, _HASHES):
        matches = list(pattern.finditer(text))
        if not matches:
            continue
        later_box = _last_boxes(text[matches[-1].end() :])
        if later_box is not None:
            return later_box
        content = matches[-1][1]
        after_hashes = _HASHES.findall(content) if pattern is _ANSWER_TAG else []
        return _last_boxes(content) or (after_hashes[-1] if after_hashes else content)
    return _last_boxes(text)


class _Box(NamedTuple):
    start: int
    end: int
    content: slice


def _last_boxes(text: str) -> str | None:
    """Returns what the last box holds. Boxes in a row, as in "\\boxed{1} and \\boxed{2}", are one list."""
    boxes: list[_Box] = []
    open_braces: list[re.Match[str]] = []
    for token in _BRACES.finditer(text):
        if token["bare"]:  # as in \boxed 2
            boxes.append(_Box(token.start(), token.end(), content=slice(token.start("bare"), token.end("bare"))))
        elif token["box"] or token[0] == "{":
            open_braces.append(token)
        elif token[0] == "}" and open_braces:
            opening = open_braces.pop()
            has_inner_box = boxes and boxes[-1].start > opening.start()
            if opening["box"] and not has_inner_box:
                boxes.append(_Box(opening.start(), token.end(), content=slice(opening.end(), token.start())))
    if not boxes:
        return None
    first = len(boxes) - 1
    while first > 0 and _BETWEEN_BOXES.fullmatch(text, boxes[first - 1].end, boxes[first].start):
        first -= 1
    return ", ".join(dict.fromkeys(text[box.content].strip() for box in boxes[first:]))


def _values(text: str) -> list[tuple[str, bool]]:
    """Returns a sentence's stretches of mathematics and its words with digits, each with whether it is LaTeX."""
    values = []
    for *maths, word in _MATH_OR_WORD.findall(text):
        if not word:
            values.append(("".join(maths), True))
        elif re.search(r"\d", word):
            values.append((word, re.search(r"\\[a-zA-Z]|[\^√]", word) is not None))
    return values


def _last_value(text: str) -> str:
    """Returns a text's last number or formula, or "" if it has none."""
    values = _values(text)
    if not values:
        return ""
    value, is_latex = values[-1]
    if is_latex:
        return _trimmed(value)
    numbers = _NUMBER.findall(value)
    return _trimmed(numbers[-1]) if numbers else ""


def _only_value(answer: str) -> str:
    """Returns the one number or formula in an answer such as "She has 7 left", and "" if that has none or several."""
    values = _values(answer) if _is_prose(answer) else []
    if len(values) != 1 or re.search(r"[\\^+*/<>]|\s-\s", answer.replace(values[0][0], "")):
        return ""
    return "" if _HEDGE.search(answer) or _MAGNITUDE.search(answer) else _trimmed(values[0][0])


def _equal(expected: str, given: str) -> bool:
    """Returns whether two answers are equal: as texts, as plain numbers, or else by math-verify."""
    if not expected or not given:
        return False
    if _as_text(expected) == _as_text(given):
        return True
    if max(len(expected), len(given)) > MAX_ANSWER_LENGTH:
        return False
    expected, expected_unit = _split_unit(expected)
    given, given_unit = _split_unit(given)
    changes_value = _HEDGE.search(given_unit) or _MAGNITUDE.search(given_unit)
    # One side may leave out the unit, unless the "unit" is something like "million" or "or more".
    if expected_unit != given_unit and ((expected_unit and given_unit) or changes_value):
        return False
    if len({match[1] for match in map(_NUMERAL_WITH_BASE.fullmatch, (expected, given)) if match}) > 1:
        return False  # math-verify drops a numeral's base, as in 52_8
    if _NUMBER.fullmatch(expected) and _NUMBER.fullmatch(given) and "/" not in expected + given:
        return Fraction(re.sub("[$,]", "", expected)) == Fraction(re.sub("[$,]", "", given))
    # math-verify reads a word as a product of letters, and so would take any anagram.
    are_words = all(_WORDS_ONLY.fullmatch(_as_text(text)) and "," not in text for text in (expected, given))
    if are_words or _is_prose(expected) or _is_prose(given):
        return _as_text(expected) == _as_text(given)
    return _equal_in_value(_as_latex(expected), _as_latex(given))


@functools.lru_cache(maxsize=4096)  # a group's completions often agree
def _equal_in_value(expected: str, given: str) -> bool:
    return _judge.equal(expected, given)


def _as_latex(answer: str) -> str:
    """Rewrites a number such as 1e-07 with a power of ten, because math-verify would read its e as Euler's number."""
    return re.sub(r"[eE]\+?(-?)0*(\d+)", r"\\times 10^{\1\2}", answer) if _NUMBER.fullmatch(answer) else answer


def _split_unit(answer: str) -> tuple[str, str]:
    """Returns an answer without its unit, and the unit in the singular, or "" if it has none."""
    unit = _UNIT.search(answer)
    if not unit:
        return answer, ""
    return answer[: unit.start()], "".join(unit.groups("")).strip().removesuffix("s")


def _is_prose(text: str) -> bool:
    """Returns whether there are words outside \\text{}. Two letters may be a product, and "or" joins a list."""
    words = [word for word in _WORD.findall(_TEXT.sub(" ", text)) if word not in ("and", "or")]
    return any(len(word) > 2 or word.lower() in ("is", "it", "so", "we") for word in words)


def _as_text(answer: str) -> str:
    """Returns an answer in lower case, with single spaces, and without commands such as \\text{}."""
    return " ".join(_TEXT.sub(r"\1", answer).casefold().split())


def _respelled(text: str) -> str:
    """Replaces each variant of a symbol, such as the Unicode minus, by the spelling that the patterns expect."""
    for variant, standard in _SPELLINGS.items():
        text = text.replace(variant, standard)
    return text


def _trimmed(answer: str) -> str:
    """Returns an answer without Markdown's stars, a sentence's punctuation, or the delimiters of mathematics."""
    answer = answer.strip().lstrip("*").rstrip(".,;*").strip()
    if match := _MATH_OR_WORD.fullmatch(answer):
        answer = "".join(match.groups("")).strip().removesuffix(".")
    return re.sub(r" |\\,", ",", answer) if _SPACED_THOUSANDS.fullmatch(answer) else answer
