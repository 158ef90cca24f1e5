"""The shape of the source: imports run one way, and a class's name says which class it is."""

import ast
import collections
import graphlib

import pytest
from tiny import ROOT

# A module may import only from its own place and from later rows. docs/design.md shows the same order.
ROWS = [
    "train serve convert api",
    "cli",
    "planning",
    "training.run",
    "training.job training.initial_state",
    "training.datasets training.program_builder",
    "training.models",
    "training.callbacks",
    "training.saving training.reporting",
    "training.rl training.objectives",
    "training",
    "video",
    "serving.http",
    "serving",
    "serving.engine",
    "weights",
    "inputs",
    "inputs.conversations",
    "inputs.tokenizer",
    "inputs.readers",
    "layers",
    "kernels",
    "runtime chips",
    "sharding hosts storage",
    "configs.loading configs.reference",
    "configs.base configs.presets",
    "errors",
]
ROW_OF = {place: number for number, row in enumerate(ROWS) for place in row.split()}


def place_of(module):
    """Returns the most specific entry of ROWS that holds the module."""
    return max((place for place in ROW_OF if f"{module}.".startswith(f"{place}.")), key=len, default=None)


@pytest.fixture(scope="module")
def trees():
    """The syntax tree of each module of the library. Recipes, tests and end_to_end/ may import from anywhere."""
    files = [*ROOT.glob("*.py")] + [
        file
        for folder in ROOT.iterdir()
        if folder.name[0].isalpha() and folder.name not in ("tests", "end_to_end", "runs", "exports", "dist")
        for file in folder.rglob("*.py")
    ]
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in files}
    is_recipe = {module for module in modules if module.startswith("configs.") and not place_of(module)}
    return {module: ast.parse(modules[module].read_text()) for module in modules.keys() - is_recipe - {"meshlm"}}


@pytest.fixture(scope="module")
def imports(trees):
    """The modules that each module imports, also inside a function."""
    found = {module: set() for module in trees}
    for module, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.split(".")[0] == "meshlm"):
                parts = node.module.split(".") if node.module else []
                parent = module.split(".")[: -node.level] + parts if node.level else parts[1:]
                candidates = {".".join(parent), *(".".join([*parent, alias.name]) for alias in node.names)}
                found[module] |= candidates & trees.keys()
    return found


def test_every_module_has_a_place(trees):
    assert not [module for module in trees if place_of(module) is None]


def test_imports_go_down_the_rows(imports):
    assert "training.step" in imports["training.program"] and "training.job" in imports["train"]
    upwards = [
        f"{module} imports {imported}"
        for module in imports
        for imported in imports[module]
        if ROW_OF[place_of(imported)] < ROW_OF[place_of(module)]
    ]
    assert not upwards


def test_no_module_imports_itself_through_others(imports):
    graphlib.TopologicalSorter(imports).prepare()  # it raises an error that lists the cycle


def test_no_two_classes_have_one_name(trees):
    homes = collections.defaultdict(list)
    for module, tree in trees.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert not {name: modules for name, modules in homes.items() if len(modules) > 1}
    assert not homes.keys() & set(collections.abc.__all__)


def test_a_config_dict_stops_at_the_door(trees):
    users = {
        module
        for module, tree in trees.items()
        if any(isinstance(node, ast.ImportFrom) and node.module == "ml_collections" for node in ast.walk(tree))
    }
    assert users == {"api", "configs.base", "configs.loading", "planning.small_job"}  # the last is a recipe too
