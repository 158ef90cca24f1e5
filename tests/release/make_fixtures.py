"""Records what version 0.1 wrote, computed and documented, for the tests in this folder.

    git worktree add ../meshlm-0.1 41b113a
    python tests/release/make_fixtures.py ../meshlm-0.1

Only that checkout's code runs, so the internal names here are those of 0.1. The script writes three files:

    folders.tar.xz    tiny models, data, stopped runs, an adapter and a converted model
    stored.json       how each run was started, the losses that it went on to, and what each model served
    documented.json   the manual's examples and commands, and the public names

Run it to add a case. It cannot fix a failing test, since users' folders stay as 0.1 wrote them.
"""

import argparse
import contextlib
import dataclasses
import datetime
import gzip
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

COMMIT = "41b113a"
HERE = Path(__file__).resolve().parent
# Version 0.1 records the absolute paths of local sources. This one takes the place of the temporary folder in them.
OLD_PLACE = "/old/place"
STOPPED_AT = 3
SIZES = {
    "vocab_size": 384,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
COMMON = {
    "model.source": "base",
    "data.max_length": 96,
    "optimizer.learning_rate": 3e-3,
    "optimizer.schedule": "cosine",
    "optimizer.warmup_steps": 1,
    "train.batch_size": 4,
    "train.steps": 6,  # which is past the end of the first epoch
    "train.shapes": 1,
}
RUNS = {
    "dpo": {"objective.name": "dpo", "data.train": "data/pairs.jsonl"},
    "qlora": {
        "data.train": "data/answers.jsonl",
        "lora.rank": 2,
        "lora.dropout": 0.1,
        "quant.weights": "nf4",
        "quant.block": 16,
        "quant.nested": True,
        "optimizer.learning_rate": 2e-2,
    },
    "streamed": {
        "data.train": "data/shards",
        "data.stream_bytes": 0,
        "data.shuffle_tokens": 200,
        "optimizer.name": "adafactor",
        "optimizer.learning_rate": 5e-2,
    },
    # Its first two steps overflow, so the checkpoint has another loss scale than the config.
    "float16": {
        "data.train": "data/answers.jsonl",
        "model.dtype": "float16",
        "train.loss_scale": 4096.0,
        "lora.rank": 2,
        "optimizer.learning_rate": 2e-2,
    },
    "precomputed": {
        "objective.name": "dpo",
        "objective.precompute_reference": True,
        "data.train": "data/pairs.jsonl",
        "tokenizer.chat_template": "data/dated.jinja",
        "train.freeze": "embed",
    },
}
METRICS = ("step", "loss", "gradient_norm", "learning_rate", "loss_scale")
SAMPLING = {"max_tokens": 5, "temperature": 0, "logprobs": 3, "ignore_eos": True}
PROMPTS = ["The sky is", [{"role": "user", "content": "What is green"}]]
# The SimPO example runs on this. The first rows of the pairs are ones that no later version drops.
SIMPO = {
    "model.source": "qwen3",
    "data.train": "data/pairs.jsonl",
    "data.eval": "",
    "data.shuffle": False,
    "objective.margin": 0.5,
    "optimizer.learning_rate": 1e-2,
    "optimizer.warmup_steps": 0,
    "train.batch_size": 2,
    "train.steps": 2,
    "train.shapes": 1,
    "checkpoint.last": False,
}
KEPT_RECIPES = ("smol_dpo", "smol_grpo", "llama8b_grpo")


def write_inputs():
    """Writes the models and the data. They have the dropout, blank answer and equal pair that 0.1 did not mind."""
    import tiny
    from tiny_tokenizer import CHATML

    tiny.write_model(Path("base"), sizes=SIZES, attention_dropout=0.1)
    tiny.write_model(Path("qwen3"), "qwen3", sizes=SIZES, num_hidden_layers=1)
    Path("data/shards").mkdir(parents=True)
    Path("data/dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + CHATML)
    tiny.write_rows(Path("data/pairs.jsonl"), paired=True)
    answers = tiny.write_rows(Path("data/answers.jsonl"), paired=False)
    blank = {"prompt": [{"role": "user", "content": "The"}], "completion": [{"role": "assistant", "content": ""}]}
    lines = [json.dumps(blank) + "\n", *answers.read_text().splitlines(keepends=True)]
    answers.write_text("".join(lines))
    Path("data/shards/a.jsonl").write_text("".join(lines[:8]))
    Path("data/shards/b.jsonl.gz").write_bytes(gzip.compress("".join(lines[8:]).encode(), mtime=0))


def record_run(name):
    """Leaves a stopped run in runs/, and returns its settings and the later metrics of the same run unbroken."""
    import meshlm

    settings = COMMON | RUNS[name] | {"run_dir": f"runs/{name}"}
    lines = meshlm.Trainer(settings, run_dir="unbroken").fit()
    shutil.rmtree("unbroken")
    with meshlm.Trainer(settings) as trainer:
        for batch in trainer.batches():
            if trainer.step(batch)["step"] == STOPPED_AT:
                break
        trainer.save()
    later = [line for line in lines if line["step"] > STOPPED_AT]
    return {"settings": settings, "later_steps": [{key: line[key] for key in METRICS if key in line} for line in later]}


def record_answers(source):
    """Returns the greedy tokens for each prompt, and the likeliest tokens with their log-probabilities at each."""
    import meshlm

    prompts = PROMPTS[:1] if source == "runs/precomputed" else PROMPTS  # whose template serves the current date
    with meshlm.load(source) as model:
        completions = model.complete(prompts, **SAMPLING)
    answers = []
    for prompt, completion in zip(prompts, completions, strict=True):
        top = [list(token.top) for token in completion.logprobs]
        assert all(first[1] - second[1] > 1e-3 for first, second, _ in top), "Another CPU could break this tie."
        answers.append({"prompt": prompt, "token_ids": completion.token_ids, "text": completion.text, "top": top})
    return answers


def record_stored(checkout):
    """Fills the current folder, and returns what stored.json holds."""
    import meshlm

    write_inputs()
    runs = {name: record_run(name) for name in RUNS}
    for flags in (
        "--model=runs/float16 --to=peft --output=adapter",
        "--model=runs/dpo --to=orbax --output=converted --config.quant.weights=int8 --config.quant.block=16",
    ):
        subprocess.run([sys.executable, "-B", checkout / "convert.py", *flags.split()], check=True)
    answers = {
        source: record_answers(source) for source in [*(f"runs/{name}" for name in RUNS), "adapter", "converted"]
    }

    # docs/grpo.md names this reward model.
    reward = {"objective.name": "reward", "data.train": "data/pairs.jsonl", "checkpoint.optimizer": False}
    meshlm.Trainer(COMMON | reward, run_dir="runs/smol_reward").fit()
    scored = {"prompt": "What is blue", "completions": ["the sky", "green and green"]}
    scored["scores"] = meshlm.load("runs/smol_reward").score(**scored)
    return {
        "date": datetime.date.today().isoformat(),
        "stopped_at": STOPPED_AT,
        "runs": runs,
        "sampling": SAMPLING,
        "answers": answers,
        "reward": scored,
    }


def code_blocks(text, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [code for language, code in found if language in languages]


def commands(text):
    """Returns a page's commands that start with `python`."""
    shell = "".join(code_blocks(text, "", "bash", "sh")).replace("\\\n", " ")
    lines = re.findall(r"^\s*(python .*)", shell, re.MULTILINE) + re.findall(r"`(python [^`]+)`", text)
    return [shlex.join(shlex.split(line, comments=True)) for line in lines]


def record_signatures():
    """Returns the parameters of each public function and method, as `inspect` prints them without their types."""
    import meshlm

    functions = {name: getattr(meshlm, name) for name in ("load", "make_config", "save_config", "Trainer", "Mean")}
    for cls in (meshlm.Model, meshlm.Trainer):
        methods = inspect.getmembers(cls, inspect.isfunction)
        functions |= {f"{cls.__name__}.{name}": method for name, method in methods if not name.startswith("_")}
    return {
        name: [str(each.replace(annotation=each.empty)) for each in inspect.signature(function).parameters.values()]
        for name, function in functions.items()
    }


def record_simpo(example):
    """Returns the part of the example that makes a file in training/objectives/, and the losses that it gives."""
    import meshlm

    source = example[: example.index("meshlm.Trainer(")].rstrip() + "\n"
    names = {}
    exec(source, names)
    lines = meshlm.Trainer(meshlm.make_config("smol_dpo", SIMPO), objective=names["build"], run_dir="simpo").fit()
    shutil.rmtree("simpo")
    return {"source": source, "settings": SIMPO, "losses": [line["loss"] for line in lines]}


def record_documented(checkout):
    """Returns what documented.json holds."""
    import meshlm
    from meshlm.configs.loading import flatten
    from meshlm.configs.presets import PRESETS
    from meshlm.serving.request import FIELDS, Sampling

    pages = {page.name: page.read_text() for page in [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]}
    examples = {name: found for name, text in pages.items() if (found := code_blocks(text, "python"))}
    defaults = flatten(meshlm.make_config())
    recipes = {file.stem: file.read_text() for file in sorted(checkout.glob("configs/*.py")) if file.stem != "base"}

    def record_recipe(name):
        changed = {key: value for key, value in flatten(meshlm.make_config(name)).items() if value != defaults[key]}
        values = json.loads(json.dumps(changed).replace(f"{checkout}/", "CHECKOUT/"))
        return {"source": recipes[name], "values": values}

    def script_flags(script):
        return re.findall(
            r'DEFINE_\w+\(\s*"(\w+)"', (checkout / script).read_text() + (checkout / "cli.py").read_text()
        )

    objective_section = pages["forking.md"].split("## An objective")[1].split("\n## ")[0]
    return {
        "examples": examples,
        "commands": sorted({command for text in pages.values() for command in commands(text)}),
        "flags": {script: script_flags(script) for script in ("train.py", "serve.py", "convert.py")},
        "defaults": defaults,
        "recipes": [name for name, source in recipes.items() if "\ndef get_config(" in source],
        "recipe_files": {name: record_recipe(name) for name in KEPT_RECIPES},
        "presets": list(PRESETS),
        "objectives": sorted(file.stem for file in checkout.glob("training/objectives/*.py")),
        "exports": meshlm.__all__,
        "signatures": record_signatures(),
        "objective_fields": [
            field.name
            for field in dataclasses.fields(meshlm.Objective)
            if re.search(rf"`{field.name}`|Objective\(.*\b{field.name}\b", objective_section)
        ],
        "sampling_options": {name: getattr(Sampling(), name) for name in FIELDS},
        "kernel_functions": dict(re.findall(r"`(forward|backward)\((.*?)\)`", pages["forking.md"])),
        "simpo": record_simpo(examples["forking.md"][0]),
    }


def write_archive(folder, checkout):
    """Packs the folder without this machine's user, paths and times."""
    for file in [*folder.rglob("*.json"), *folder.rglob("commit_success.txt")]:
        if str(folder) in (text := file.read_text()):
            file.write_text(text.replace(str(folder), OLD_PLACE))
    with tarfile.open(HERE / "folders.tar.xz", "w:xz") as archive:
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            entry = tarfile.TarInfo(str(file.relative_to(folder)))
            entry.size = file.stat().st_size
            for private in (folder, checkout):
                assert bytes(private) not in file.read_bytes(), f"{entry.name} names {private}."
            with file.open("rb") as content:
                archive.addfile(entry, content)


def write_json(name, value):
    """Writes indented JSON in which a list of numbers takes one line."""
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
    text = re.sub(r"\[\n[-+\d.e,\s\[\]]*\d\n *\]", lambda numbers: re.sub(r"\n *", "", numbers[0]), text)
    (HERE / name).write_text(text + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help=f"a checkout of commit {COMMIT}")
    checkout = parser.parse_args().checkout.resolve()
    if (checkout / ".git").exists():
        head = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
        if not head.startswith(COMMIT):
            parser.error(f"{checkout} is at commit {head[:7]}, not {COMMIT}.")
    elif (checkout / "CHANGELOG.md").exists() or not (checkout / "meshlm.py").exists():  # 0.1 had no changelog
        parser.error(f"{checkout} does not hold the files of commit {COMMIT}.")

    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "HF_HUB_OFFLINE": "1"}
    sys.dont_write_bytecode = True
    sys.path[:0] = [str(checkout), str(checkout / "tests")]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        stored = record_stored(checkout)
        documented = record_documented(checkout)
        write_archive(Path.cwd(), checkout)
    write_json("stored.json", stored)
    write_json("documented.json", documented)


if __name__ == "__main__":
    main()
