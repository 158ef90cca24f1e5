"""A small random model, its tokenizer, and data that it can learn. Needs no download, torch or transformers.

python -m end_to_end.toy --output=DIR [--experts=8] [--layers=2] [--tpu]

The folder gets model/ (in Hugging Face's format), and pretrain.jsonl, sft.jsonl and dpo.jsonl, named by objective.
Nothing here starts a JAX back end, so a process that uses it leaves the TPU free.
"""

import argparse
import functools
import itertools
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from meshlm.weights.family import read_architecture
from meshlm.weights.json_files import write_json
from meshlm.weights.mapping import tensor_mappings
from meshlm.weights.safetensors_io import LazyTensor, write_tensors

COLOURS = {"sky": "blue", "leaf": "green", "snow": "white", "coal": "black"}
FACTS = {f"What colour is the {thing}?": f"The {thing} is {colour}." for thing, colour in COLOURS.items()}
_OPENINGS = ("", "Hello. ", "Tell me. ", "Hello. Tell me. ")  # so that rows differ in length

VOCAB_SIZE = 384
_SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def model_config(experts: int = 0, layers: int = 2, tpu: bool = False) -> dict[str, Any]:
    """Returns the config of a Llama, or with `experts` a Mixtral. With `tpu`, sizes fill the kernels' 128 lanes."""
    head_dim = 128 if tpu else 16
    config = {
        "model_type": "mixtral" if experts else "llama",
        "architectures": ["MixtralForCausalLM" if experts else "LlamaForCausalLM"],
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 4 * head_dim,
        "intermediate_size": 8 * head_dim,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    return config | ({"num_local_experts": experts, "num_experts_per_tok": min(2, experts)} if experts else {})


def write_model(folder: Path, experts: int = 0, layers: int = 2, tpu: bool = False) -> Path:
    """Writes float32 weights, which are the same on every call, and the tokenizer."""
    config = model_config(experts, layers, tpu)
    family, arch = read_architecture(config, "the toy config")
    tensors = {
        mapping.tensor: LazyTensor(
            mapping.shape, np.dtype("float32"), functools.partial(_weight, mapping.tensor, mapping.shape)
        )
        for mapping in tensor_mappings(family, arch)
    }
    write_tokenizer(folder)
    write_json(folder / "config.json", config)
    write_tensors(folder, tensors, 10**9)
    return folder


def _weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 1:  # a norm's scale
        return np.ones(shape, np.float32)
    deviation = 1.0 if "embed" in name else 0.5 * shape[-1] ** -0.5
    return deviation * np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def write_tokenizer(folder: Path, size: int = VOCAB_SIZE) -> None:
    """Writes a byte-level BPE tokenizer with ChatML, in which each word of the data is one token."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    text = "\n".join(["user", "assistant", _OPENINGS[-1] + next(iter(FACTS)), *FACTS, *FACTS.values()])
    tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = [word for word, _ in splitter.pre_tokenize_str(text) if len(word) > 1]
    tokens += dict.fromkeys(words)
    tokens += [f"<unused{number}>" for number in range(len(tokens), size)]  # whatever is sampled can be decoded
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))  # whole words, or else bytes
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    backend.add_special_tokens(list(_SPECIAL_TOKENS))
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    names = {"bos_token": _SPECIAL_TOKENS[0], "eos_token": _SPECIAL_TOKENS[2], "pad_token": _SPECIAL_TOKENS[2]}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE, **names}
    write_json(folder / "tokenizer_config.json", config)


def write_data(file: Path, objective: str, count: int = 64) -> Path:
    """Writes `count` rows that teach FACTS, for pretrain, sft or dpo. A rejected answer has the wrong colour."""
    cases = itertools.cycle(itertools.product(range(1, len(COLOURS)), _OPENINGS, enumerate(FACTS.items())))
    things, colours = list(COLOURS), list(COLOURS.values())
    with file.open("w") as output:
        for shift, opening, (number, (question, answer)) in itertools.islice(cases, count):
            wrong = f"The {things[number]} is {colours[(number + shift) % len(colours)]}."
            prompt, right = _turn("user", opening + question), _turn("assistant", answer)
            rows = {
                "pretrain": {"text": f"{opening}{question}\n{answer}"},
                "sft": {"prompt": prompt, "completion": right},
                "dpo": {"prompt": prompt, "chosen": right, "rejected": _turn("assistant", wrong)},
            }
            print(json.dumps(rows[objective]), file=output)
    return file


def _turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--experts", type=int, default=0, help="0 for a dense Llama, or else a Mixtral with so many")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tpu", action="store_true", help="sizes that the TPU kernels take")
    options = parser.parse_args()
    if options.experts < 0 or options.layers < 1:
        parser.error("--experts must be 0 or more, and --layers 1 or more.")
    if options.output.is_file() or any(options.output.glob("*")):
        parser.error(f"{options.output} already exists and is not an empty folder.")
    write_model(options.output / "model", options.experts, options.layers, options.tpu)
    for objective in ("pretrain", "sft", "dpo"):
        write_data(options.output / f"{objective}.jsonl", objective)
    print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main()
