"""TRL's own ORPO and reward losses, as oracles."""

import itertools
import json
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl


def preference_loss_with_trl(config, model: Any, output: Path) -> Any:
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
