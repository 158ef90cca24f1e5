"""Writes docs/config.md from the keys and comments of base.py: python -m meshlm.configs.reference"""

import inspect
import json
import re
from pathlib import Path

from .base import Config, Section

_HEAD = """# Config reference

Made from [configs/base.py](../configs/base.py) by `python -m meshlm.configs.reference`. Set a key in a recipe, or as
`--config.KEY=VALUE`. A mapping takes JSON, `NAME=VALUE,NAME=VALUE`, or one entry as `--config.KEY.NAME=VALUE`.
[Patterns](quantization.md) choose weights, and [this table](migrating.md) has other trainers' names.
"""


def render() -> str:
    """Returns the page, which has one table for each section."""
    config = Config()
    sections = {name: value for name, value in vars(config).items() if isinstance(value, Section)}
    tables = [_table(config, title="General", prefix="")]
    tables += [_table(section, title=name, prefix=f"{name}.") for name, section in sections.items()]
    return "\n".join([_HEAD, *tables])


def _table(section: Section, title: str, prefix: str) -> str:
    commented_fields = re.findall(r"((?:^    # .*\n)+)    (\w+):", inspect.getsource(type(section)), re.MULTILINE)
    comments = {name: " ".join(line[6:] for line in comment.splitlines()) for comment, name in commented_fields}
    rows = []
    for name, default in vars(section).items():
        if not isinstance(default, Section):
            assert name in comments, f"{prefix}{name} needs a comment on the line above it in configs/base.py"
            rows.append(f"| `{prefix}{name}` | `{json.dumps(default)}` | {comments[name]} |\n")
    return f"## {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "config.md").write_text(render())
