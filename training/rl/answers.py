"""Finds the final answer in a text, and compares it with the right one.

Plain numbers and words are compared here, and all other mathematics by math-verify. The text is a model's, so every
pattern takes time in proportion to its length.
"""

import functools
import re
from fractions import Fraction

from .math_judge import MathJudge

LONGEST_ANSWER = 1000  # characters; a longer one is right only if it is the expected text itself

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+|/[1-9]\d*)?(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?{_DIGITS}", re.ASCII)
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)
_HASHES = re.compile(r"(?<!#)#{4,}+([^\n]{1,1000}+(?=\s*+\Z)|[-$\d.,/ ]++(?=\n))")  # any other such line is a heading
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
_BASE = re.compile(r"[\dA-F.]+_\{?(\d+)\}?")
_HEDGE = re.compile(r"\b(?:or|not|than|least|most)\b")
_MAGNITUDE = re.compile(r"\b(?:hundred|thousand|[mb]illion|trillion|dozen)|[百千万萬亿億]")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?:(?: |\\,)\d{3})+")
_SPELLINGS = {"\u2212": "-", "{,}": ",", "\\!": "", "\\$": "$", "€": "$", "£": "$", "°": "^\\circ", "π": "\\pi "}

_judge = MathJudge()


def is_right(completion: str, solution: str) -> bool:
    """Returns whether the completion's final answer is the solution's. What it wrote while reasoning is no answer."""
    solution, completion = (_respelled(text.rpartition("</think>")[2]) for text in (solution, completion))
    if "<think>" in completion:  # it was cut off while reasoning
        return False
    expected = _trimmed(solution if (marked := marked_answer(solution)) is None else marked)
    if (marked := marked_answer(completion)) is not None:
        given = _trimmed(marked)
        return _equal(expected, given) or _equal(expected, _only_value(given))
    whole = _trimmed(completion)
    is_bare = not _is_prose(whole) and (not _NUMBER.fullmatch(expected) or "\\" in whole or "^" in whole)
    return _as_text(whole) == _as_text(expected) != "" or _equal(expected, whole if is_bare else _last_value(whole))


def marked_answer(text: str) -> str | None:
    """Returns the last answer in <answer> tags, after #### or in \\boxed{}. Of nested marks, the inner counts."""
    for pattern in (_ANSWER_TAG, _HASHES):
        if matches := list(pattern.finditer(text)):
            last = matches[-1]
            later, inner = _last_boxes(text[last.end() :]), last[1]
            if later is not None:
                return later
            hashes = _HASHES.findall(inner) if pattern is _ANSWER_TAG else []
            return _last_boxes(inner) or (hashes[-1] if hashes else inner)
    return _last_boxes(text)


def _last_boxes(text: str) -> str | None:
    """Returns what the last box holds. Boxes in a row, as in "\\boxed{1} and \\boxed{2}", are one list."""
    boxes: list[tuple[int, int, slice]] = []  # each one's start, end and content
    opened: list[re.Match[str]] = []
    for token in _BRACES.finditer(text):
        if token["bare"]:
            boxes.append((*token.span(), slice(*token.span("bare"))))
        elif token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (start := opened.pop())["box"]:
            holds_a_box = boxes and boxes[-1][0] > start.start()
            boxes += [] if holds_a_box else [(start.start(), token.end(), slice(start.end(), token.start()))]
    first = len(boxes) - 1
    while first > 0 and _BETWEEN_BOXES.fullmatch(text, boxes[first - 1][1], boxes[first][0]):
        first -= 1
    return ", ".join(dict.fromkeys(text[content].strip() for *_, content in boxes[first:])) if boxes else None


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
    """Returns what a text without a marked answer stands for: its last number or formula."""
    value, is_latex = (_values(text) or [("", True)])[-1]
    return _trimmed(value if is_latex else (_NUMBER.findall(value) or [""])[-1])


def _only_value(answer: str) -> str:
    """Returns the one number or formula in an answer such as "She has 7 left", and "" if that has none or several."""
    values = _values(answer) if _is_prose(answer) else []
    if len(values) != 1 or re.search(r"[\\^+*/<>]|\s-\s", answer.replace(values[0][0], "")):
        return ""
    return "" if _HEDGE.search(answer) or _MAGNITUDE.search(answer) else _trimmed(values[0][0])


def _equal(expected: str, given: str) -> bool:
    if not expected or not given:
        return False
    if _as_text(expected) == _as_text(given):
        return True
    if max(len(expected), len(given)) > LONGEST_ANSWER:
        return False
    (expected, expected_unit), (given, given_unit) = _split_unit(expected), _split_unit(given)
    changes_value = _HEDGE.search(given_unit) or _MAGNITUDE.search(given_unit)
    if expected_unit != given_unit and ((expected_unit and given_unit) or changes_value):
        return False
    if len({match[1] for match in map(_BASE.fullmatch, (expected, given)) if match}) > 1:
        return False  # math-verify drops a numeral's base, as in 52_8
    if _NUMBER.fullmatch(expected) and _NUMBER.fullmatch(given) and "/" not in expected + given:
        return Fraction(re.sub("[$,]", "", expected)) == Fraction(re.sub("[$,]", "", given))
    # math-verify reads a word as a product of letters, and so would take any anagram.
    are_words = all(_WORDS_ONLY.fullmatch(_as_text(each)) and "," not in each for each in (expected, given))
    if are_words or _is_prose(expected) or _is_prose(given):
        return _as_text(expected) == _as_text(given)
    return _equal_in_value(_as_latex(expected), _as_latex(given))


@functools.lru_cache(maxsize=4096)  # a group's completions often agree
def _equal_in_value(expected: str, given: str) -> bool:
    return _judge.equal(expected, given)


def _as_latex(answer: str) -> str:
    """Spells out a number such as 1e-07, in which math-verify would see Euler's."""
    return re.sub(r"[eE]\+?(-?)0*(\d+)", r"\\times 10^{\1\2}", answer) if _NUMBER.fullmatch(answer) else answer


def _split_unit(answer: str) -> tuple[str, str]:
    unit = _UNIT.search(answer)
    return (answer[: unit.start()], "".join(unit.groups("")).strip().removesuffix("s")) if unit else (answer, "")


def _is_prose(text: str) -> bool:
    """Returns whether there are words outside \\text{}. Two letters may be a product, and "or" joins a list."""
    words = [word for word in _WORD.findall(_TEXT.sub(" ", text)) if word not in ("and", "or")]
    return any(len(word) > 2 or word.lower() in ("is", "it", "so", "we") for word in words)


def _as_text(answer: str) -> str:
    return " ".join(_TEXT.sub(r"\1", answer).casefold().split())


def _respelled(text: str) -> str:
    for theirs, ours in _SPELLINGS.items():
        text = text.replace(theirs, ours)
    return text


def _trimmed(answer: str) -> str:
    """Returns an answer without Markdown's stars, a sentence's punctuation, or the delimiters of mathematics."""
    answer = answer.strip().lstrip("*").rstrip(".,;*").strip()
    whole = _MATH_OR_WORD.fullmatch(answer)
    answer = "".join(whole.groups("")).strip().removesuffix(".") if whole else answer
    return re.sub(r" |\\,", ",", answer) if _SPACED_THOUSANDS.fullmatch(answer) else answer
