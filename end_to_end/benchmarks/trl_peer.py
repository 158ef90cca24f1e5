"""Trains with TRL on this project's settings: the peer of the benchmark, and the oracle of the tests.

python -m end_to_end.benchmarks.trl_peer RUN_DIR '{"model.source": …}'
"""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from ml_collections import ConfigDict

from meshlm.configs.loading import load_config

from .trl_settings import Recorder, trainer_arguments


def train_with_trl(config: ConfigDict, output: Path) -> tuple[list[dict[str, float]], Any]:
    """The metrics of each step, and the trained model. `data.train` is JSON Lines in one of TRL's own forms.

    With `lora.rank`, `model.source` may be a PEFT folder.
    """

    def load(source: str) -> Any:
        if not (Path(source) / "adapter_config.json").exists():
            return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        base = load(peft.PeftConfig.from_pretrained(source).base_model_name_or_path or "")
        return peft.PeftModel.from_pretrained(base, source, is_trainable=True)

    objective, recorder, arguments = config.objective, Recorder(), trainer_arguments(config, output)
    rows = [json.loads(line) for line in Path(config.data.train).read_text().splitlines()]
    model = load(config.model.source)
    continues = isinstance(model, peft.PeftModel)
    base = model.peft_config["default"].base_model_name_or_path if continues else config.model.source
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lora = peft.LoraConfig(r=config.lora.rank or 1, lora_alpha=config.lora.alpha, target_modules="all-linear")
    common = dict(
        model=model,
        peft_config=lora if config.lora.rank and not continues else None,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[recorder],
    )
    trainer: Any
    if objective.name == "dpo":
        loss = "sigmoid" if objective.loss == "auto" else objective.loss
        settings = trl.DPOConfig(**arguments, beta=objective.beta, loss_type=[loss])
        reference = None if config.lora.rank else load(objective.reference or config.model.source)
        trainer = trl.DPOTrainer(**common, args=settings, ref_model=reference)
    elif objective.name == "pretrain":  # transformers' own Trainer, on rows of `input_ids`
        ours_only = ("max_length", "router_aux_loss_coef")
        plain = transformers.TrainingArguments(**{name: arguments[name] for name in arguments if name not in ours_only})
        collate = transformers.DataCollatorForSeq2Seq(tokenizer)
        labelled = [row | {"labels": row["input_ids"]} for row in rows]
        trainer = transformers.Trainer(model, plain, collate, labelled, callbacks=[recorder])  # type: ignore[arg-type]
    else:
        only_completions = config.data.train_on == "assistant"
        trainer = trl.SFTTrainer(**common, args=trl.SFTConfig(**arguments, completion_only_loss=only_completions))
    trainer.train()
    return recorder.lines, trainer.model


def preference_loss_with_trl(config: ConfigDict, model: Any, output: Path) -> Any:
    """The ORPO or reward loss of all of `data.train`, whose rows have prompt_ids, chosen_ids and rejected_ids."""
    rows = [json.loads(line) for line in Path(config.data.train).read_text().splitlines()]
    objective, tokenizer = config.objective, transformers.AutoTokenizer.from_pretrained(config.model.source)
    arguments: dict[str, Any] = dict(
        output_dir=str(output), gradient_checkpointing=False, bf16=False, use_cpu=True, report_to="none"
    )
    sides = ("chosen", "rejected")
    trainer: Any
    if objective.name == "reward":
        whole = [
            {f"{side}_ids": row["prompt_ids"] + row[f"{side}_ids"] for side in sides}
            | {"margin": row.get("margin", 0.0) + objective.margin}
            for row in rows
        ]
        settings = trl.RewardConfig(**arguments, center_rewards_coefficient=objective.centering)
        data = datasets.Dataset.from_list(whole)
        trainer = trl.RewardTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        return trainer.compute_loss(model, trainer.data_collator(whole))

    from trl.experimental import orpo  # warns as it is imported

    # This trainer takes only text, so it is built on a stand-in, and then given the ids.
    data = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    trainer = orpo.ORPOTrainer(
        model, orpo.ORPOConfig(**arguments, beta=objective.beta), train_dataset=data, processing_class=tokenizer
    )
    features: list[dict[str, list[int]]] = [{} for _ in rows]
    for (row, each), side in itertools.product(zip(rows, features, strict=True), sides):
        prompt, answer = row["prompt_ids"], row[f"{side}_ids"]
        each[f"{side}_input_ids"], each[f"{side}_labels"] = prompt + answer, [-100] * len(prompt) + answer
        each[f"{side}_attention_mask"] = [1] * len(prompt + answer)
    batch = trainer.data_collator(features)
    if objective.train_prompt:
        return trainer.compute_loss(model, batch)
    # TRL has no such setting. Its odds ratio goes with transformers' own loss on the chosen answers.
    odds = trainer.odds_ratio_loss(*trainer.concatenated_forward(model, batch)[:2])[0]
    chosen = {name: batch[f"chosen_{name}"] for name in ("input_ids", "attention_mask", "labels")}
    return model(**chosen).loss - odds.mean()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    lines, _ = train_with_trl(load_config(overrides=json.loads(sys.argv[2])), folder)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
