"""A resumed run notices a function that was redefined under its name, and nothing else about it."""

import functools
import itertools
import linecache
import re

import pytest
from test_run_identity import edit_config, go_on

from meshlm.errors import UserError
from meshlm.training.saving.function_fingerprints import fingerprints

CELL = """
import functools, re
LIMIT, WORDS, PATTERN, calls, cache = 3, {"yes", "no"}, re.compile("a+"), 0, {}
def short(text):
    return len(text) < LIMIT + calls + len(cache)
@functools.cache
def clean(text):
    return f"{text.strip()!r:>{LIMIT}}{len(text):03}"
class Judge:
    def __init__(self, bonus):
        self.bonus, self.seen = bonus, 0
    def __call__(self, text):
        self.seen += 1
        return self.bonus
judge = Judge(0.5)
first, second = lambda text: text[0], lambda text: (lambda: text[1])()
def count(text):
    global calls
    calls += 1
    cache[text] = calls
def reward(completions, scale=2):
    return [count(x) or scale * short(clean(x)) + judge(x) + (second(x) in WORDS) + bool(PATTERN.match(x))
            for x in completions]
"""
_cells = itertools.count()


def run_cell(text, keeps_source=True):
    """Defines `reward` as IPython does, which gives each cell a new name and keeps its text in linecache."""
    name, names = f"<cell-{next(_cells)}>", {"__name__": "__main__"}
    if keeps_source:
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), names)
    return names["reward"]


def fingerprint(function):
    return fingerprints({"reward": function})["reward"]


@pytest.mark.parametrize("keeps_source", [True, False])
def test_a_change_to_a_function_or_to_what_it_reads_changes_its_fingerprint(keeps_source):
    changes = {
        "scale * short": "scale + short",
        "scale=2": "scale=1",
        "< LIMIT": "> LIMIT",
        "= 3,": "= 4,",
        '"no"': '"maybe"',
        '"a+"': '"b+"',
        "strip": "lower",
        "Judge(0.5)": "Judge(0.6)",
        "return self.bonus": "return -self.bonus",
        "text[1]": "text[-1]",
    }
    cells = [CELL, *(CELL.replace(old, new) for old, new in changes.items())]
    assert len({fingerprint(run_cell(cell, keeps_source)) for cell in cells}) == len(cells)
    assert len({fingerprint(functools.partial(run_cell(CELL), scale=[each])) for each in (1, 2)}) == 2


@pytest.mark.parametrize("keeps_source", [True, False])
def test_comments_layout_unused_code_and_state_do_not_change_it(keeps_source):
    edited = "# A comment.\n" + CELL.replace("scale=2):", "\n  scale = 2):  # why\n").replace("text[0]", "text[5]")
    edited = edited.replace("def short(text):", 'def short(text):\n    """Is it short?"""') if keeps_source else edited
    (used := run_cell(edited, keeps_source))(["some", "text"])
    assert fingerprint(used) == fingerprint(run_cell(CELL, keeps_source))


def test_a_value_that_differs_in_each_process_counts_by_its_expression():
    cell = "import uuid\nKEY = uuid.uuid4().hex\nPATH = KEY + '/a'\ndef reward(completions):\n    return KEY, PATH\n"
    assert fingerprint(run_cell(cell)) == fingerprint(run_cell(cell)) != fingerprint(run_cell(cell.replace("/a", "/b")))


def test_a_fingerprint_is_the_same_in_every_process_and_version_of_python():
    """Stored runs hold these, so this value must not change."""
    assert fingerprint(run_cell(CELL)) == "source:1d89171e096b4ae2"


@pytest.mark.parametrize("key", ["data.format", "objective.rewards", "optimizer.schedule"])
def test_a_function_that_a_cell_redefines_is_refused_as_another_run(llama, tmp_path, key):
    def resume(cell):
        function = run_cell(cell)
        go_on(tmp_path, llama, **{key: [{"function": function}] if key == "objective.rewards" else function})

    resume(CELL)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    resume("# run again\n" + CELL)
    with pytest.raises(UserError, match=rf"different run: the code of {re.escape(key)}\S* has changed"):
        resume(changed := CELL.replace("< LIMIT", "> LIMIT"))
    edit_config(tmp_path, lambda config: config.pop("code"))  # as the release stored it
    resume(changed)
    edit_config(tmp_path, lambda config: config.update(code=dict.fromkeys(config["code"])))
    for cell in (CELL, changed):
        resume(cell)
