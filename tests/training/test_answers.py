"""The shipped rewards: which answers are right, and that nothing a model writes can run or hang."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshlm.training.rl import reward_functions
from meshlm.training.rl.math_judge import MathJudge

HALF_ROOT = r"\frac{\sqrt{3}}{2}"
MATRIX = r"\begin{pmatrix} %s \\ -2 \end{pmatrix}"
# The expected answer, one that equals it, and one that does not. They are model-written, in the manner of MATH.
ANSWERS = [
    ("7", "7.0", "-7"),
    ("2", r"\sqrt{4}", HALF_ROOT),
    ("2", "x = 2", "2t"),
    ("2", r"2 \text{ cm}^2", r"2\mathrm{i}"),
    ("5", "5 apples", "5!"),
    ("4", "It is 4 in all.", "3 or 4"),
    ("18", r"\$18.00", "18x"),
    ("18", "**18**", "ab + 18"),
    ("7", "7 at noon", "7 or more"),
    ("1000", r"1\,000", "less than 1000"),
    ("52_8", "52_{8}", "52_6"),
    ("50", r"50\%", "5"),
    ("1e-07", "10^{-7}", "0.0000002"),
    (HALF_ROOT, r"\dfrac{\sqrt3}2", "2"),
    (r"\frac{1}{3}", "0.333333", "0.33"),
    (r"\frac{1}{2^{99}}", "2^{-99}", r"\frac{1}{2^{98}}"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)", r"(\frac{\pi}{2}, 3)"),
    ("(1, 2)", r"\left(1,2\right)", "(2, 1)"),
    (r"(-\infty, 2] \cup (3, 4)", r"(3,4) \cup (-\infty,2]", r"(-\infty, 2) \cup (3, 4)"),
    (r"3\sqrt{13}", r"\sqrt{117}", "13"),
    (r"90^\circ", "90°", "9"),
    ("6 - 5i", "-5i + 6", "6 + 5i"),
    ("x^2 + 2x + 1", "(x+1)^2", "1"),
    ("y = 2x + 3", "y = 3 + 2x", "y = 2x"),
    ("1, -2", r"-2 \text{ and } 1", "1"),
    (r"1 \pm \sqrt{19}", r"1 + \sqrt{19}, 1 - \sqrt{19}", r"1 + \sqrt{19}"),
    (r"10,\!080", "10080", "80"),
    (r"137 \frac{1}{2}", "137.5", "68.5"),
    (MATRIX % "1/2", MATRIX % "0.5", MATRIX % "2"),
    (r"5.4 \text{ cents}", "5.4", r"5.4 \text{ dollars}"),
    (r"\text{(C)}", "C", "B"),
    (r"\text{Evelyn}", "evelyn", "Evenly"),
    ("Apollo 11", "apollo  11", "Gemini 11"),
]
MARKS = [
    r"Of the 3 ways, we get $\boxed{%s}$ in 2 steps.",
    r"<answer>\boxed{%s}</answer>",
    "<answer> %s </answer>",
    "<think>Is it \\boxed{99}?</think><answer>Take 3 of $x^{2}$.\nSo it is \\[\\boxed{%s}.\\]</answer>",
    "It takes 3 steps.\n#### %s",
]


def reward(completion, answer):
    return reward_functions.exact_answer([completion], answer=[answer])[0]


@pytest.mark.parametrize(("expected", "equal", "other"), ANSWERS)
def test_an_answer_is_compared_by_value_however_it_is_marked(expected, equal, other):
    for mark in MARKS:
        assert [reward(mark % each, expected) for each in (expected, equal, other)] == [1, 1, 0], mark
        assert [reward(mark % each, MARKS[0] % expected) for each in (equal, other)] == [1, 0], mark


@pytest.mark.parametrize(
    ("completion", "expected", "wanted"),
    [
        (f"So it is ${HALF_ROOT}$.", HALF_ROOT, 1),
        (f"So it is ${HALF_ROOT}$.", 2, 0),
        (f"So it is {HALF_ROOT}", 2, 0),
        (HALF_ROOT, HALF_ROOT, 1),
        ("She paid $5 and then $7.", 7, 1),
        ("答案是7。", 7, 1),
        (r"The roots are $\boxed{1}$ and $\boxed{2}$.", "2, 1", 1),
        (r"\boxed{3} or \boxed{4}", 4, 0),
        (r"First \boxed{3}. No, that was wrong: \boxed{4}", 4, 1),
        (r"So $\boxed 2$ of 5.", 2, 1),
        (r"\boxed{\{1, 2\}}", r"\{2, 1\}", 1),
        (r"<think>\boxed{7}</think>It is 8.", 7, 0),
        (r"<think>Maybe \boxed{7}, but wait", 7, 0),
        (r"\boxed{5 million}", 5, 0),
        ("<answer></answer> 7", 7, 0),
        ("7", float("nan"), None),
        ("7", " ", None),
    ],
)
def test_the_final_answer_is_found(completion, expected, wanted):
    assert reward(completion, expected) == wanted


def test_an_answer_is_never_run_as_code(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for answer in (code, rf"\text{{{code}}} + 1", rf"\operatorname{{{code}}}(2)", f"x_{{{code}}}"):
        assert reward(rf"\boxed{{{answer}}}", "x + 1") == 0
    assert not list(tmp_path.iterdir())


def test_an_endless_calculation_is_wrong_on_any_thread_and_the_next_answer_is_judged(caplog):
    judge = MathJudge(cpu_seconds=1)
    with ThreadPoolExecutor(1) as thread:
        verdicts = list(thread.map(judge.equal, ["2", "2"], ["9^{9^{9^{9}}}", "1 + 1"], timeout=120))
    judge.close()
    assert verdicts == [False, True] and "too costly" in caplog.text


@pytest.mark.parametrize(
    "piece", ["\\boxed{", "\\boxed{1}", "<answer>", "</think><answer>", "#", "#### ", "$\\", "\\(", "9", "1,000", " "]
)
def test_a_completion_that_repeats_itself_is_judged_in_linear_time(piece):
    completion, began = f"It is {piece * (200_000 // len(piece))} x\nThe end.", time.process_time()
    assert reward(completion, 7) == reward_functions.format([completion])[0] == 0
    assert time.process_time() - began < 2
