"""Converts a model between formats.

python convert.py --model=SOURCE --to=hf --output=DIR [--config.model.param_dtype=bfloat16]
"""

from pathlib import Path

from absl import flags
from ml_collections import ConfigDict

from meshlm import cli
from meshlm.errors import UserError
from meshlm.weights.export import export_hf
from meshlm.weights.sources import open_source
from meshlm.weights.tokenizer_files import optional_tokenizer

TO = flags.DEFINE_enum("to", "hf", ["hf"], "The format to write: hf is a folder that transformers loads.")
OUTPUT = flags.DEFINE_string("output", "", "The folder to write, which must be new or empty.")


def main(config: ConfigDict) -> None:
    if not OUTPUT.value:
        raise UserError("--output is not set. Give the folder to write.")
    source = open_source(config.model.source)
    tokenizer = optional_tokenizer(config.tokenizer, source)
    export_hf(source, tokenizer, Path(OUTPUT.value).expanduser(), config.model.param_dtype, 5 * 10**9)
    print(f"Wrote {OUTPUT.value}" + ("." if tokenizer else f", without a tokenizer: {source.name} has none."))


def run() -> None:
    cli.run(main)


if __name__ == "__main__":
    run()
