"""Writes a model as a Hugging Face folder."""

import collections
import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers

from .. import storage
from ..errors import UserError
from ..inputs.conversations.codec import stop_ids
from ..inputs.tokenizer.tokenizer import Tokenizer
from ..inputs.tokenizer.transformers_classes import is_qwen2
from .hub import ids_in, read_json, write_json
from .mapping import export_tensors
from .padding import choose_pad
from .peft import write_peft
from .reward_input import write_reward_input
from .safetensors_io import write_tensors
from .sources import BASE_FORMATS, ModelSource, formats_as_json

log = logging.getLogger(__name__)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PLAIN_TOKENIZER = """from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
"""


@contextlib.contextmanager
def whole_or_nothing(output: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `output` if the block ends well. Otherwise nothing is left behind."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists and is not an empty folder. Choose another, or remove it.")
    output = output.resolve()
    if output == Path.cwd() or output.is_mount():
        raise UserError(f"{output} is the current folder or a mount point, and cannot be replaced. Name one inside it.")
    partial = output.with_name(f".{output.name}.partial-{os.getpid()}")
    new_parents = [parent for parent in output.parents if not parent.exists()]
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.replace(output)
    except Exception as error:  # each library that writes has its own kind of exception
        number = storage.error_number(error)
        if number is None or number not in _NO_ROOM:
            raise
        raise UserError(
            f"{output} could not be written: {os.strerror(number)}. Nothing is left of it. Make room, choose a folder"
            " on another disk, or write a narrower dtype such as bfloat16."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        for parent in new_parents:
            with contextlib.suppress(OSError):  # it holds the output, or another's files
                parent.rmdir()


def export_hf(source: ModelSource, tokenizer: Tokenizer | None, output: Path, dtype: str, shard_bytes: int) -> None:
    model_class = source.family.class_for(source.arch)
    with whole_or_nothing(output) as folder:
        tensors = export_tensors(source.weights, source.family, source.arch, dtype)
        write_tensors(folder, tensors, shard_bytes)
        sizes: collections.Counter[str] = collections.Counter()
        for tensor in tensors.values():
            sizes[tensor.dtype.name] += tensor.nbytes
        config = _config(source, model_class, sizes.most_common(1)[0][0])
        if tokenizer:
            tokenizer.save(folder)
            if source.family.model_type == "qwen2":
                _keep_own_rule(folder)
        if source.arch.scores:
            write_reward_input(source, folder)
            config["pad_token_id"] = choose_pad(source, tokenizer, folder)
        else:
            write_json(folder / "generation_config.json", _generation_config(source.generation_config, tokenizer))
        write_json(folder / "config.json", config)


def export_peft(source: ModelSource, tokenizer: Tokenizer | None, output: Path) -> None:
    if source.adapter is None:
        raise UserError(f"--to=peft needs a run with lora.rank above 0, and {source.name} is a whole model.")
    if source.arch.vision_codes:
        raise UserError(f"PEFT has no place for the vision embedding and head of {source.name}. Merge with --to=hf.")
    source.family.class_for(source.arch)  # PEFT needs one to adapt
    base = source.adapter.base.resized_from or source.adapter.base
    if tokenizer and base.arch.vocab_size < tokenizer.vocab_size < source.arch.vocab_size:
        # PEFT grows the base to the tokenizer's length, and has no place for rows that only pad the vocabulary.
        source = source.with_vocabulary(tokenizer.vocab_size)
    assert source.adapter is not None
    with whole_or_nothing(output) as folder:
        write_peft(folder, source.adapter.lora, source.parts, source.family, source.arch, source.adapter.base.identity)
        if source.formats:
            write_json(folder / BASE_FORMATS, formats_as_json(source.formats))
            log.warning("This adapter was trained on a quantized base. PEFT gives other logits unless its base is too.")
        if source.adapter.base.ours:
            log.warning("PEFT cannot open the base, %s. Give it an export of that.", source.adapter.base.name)
        if tokenizer:
            tokenizer.save(folder)
        if source.arch.scores:  # an adapter cannot change its base's config
            write_reward_input(source, folder)
            pad = choose_pad(source, tokenizer, folder)
            log.warning("For PEFT, load this reward model's base with num_labels=1 and pad_token_id=%s.", pad)


def _keep_own_rule(folder: Path) -> None:
    """Keeps transformers 5 from splitting text by Qwen2's rule, if the tokenizer in `folder` has another.

    For a qwen2 model it ignores `tokenizer_class`, unless the tokenizer has an `auto_map`. The file that this names is
    run only under trust_remote_code=True, and changes nothing.
    """
    if not is_qwen2(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))):
        file, classes = folder / "tokenizer_config.json", [None, "tokenization_plain.PlainTokenizer"]
        write_json(file, read_json(file) | {"auto_map": {"AutoTokenizer": classes}})
        (folder / "tokenization_plain.py").write_text(_PLAIN_TOKENIZER)


def _generation_config(config: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Returns the config with the ids that training ends an answer with: the template's end of turn, and EOS."""
    ends = ids_in(config, "eos_token_id")
    if not (more := [index for index in (stop_ids(tokenizer) if tokenizer else []) if index not in ends]):
        return config
    own = {name: value for name, value in config.items() if name != "_from_model_config"}
    return own | {"eos_token_id": [*more, *ends]}


def _config(source: ModelSource, model_class: str, dtype: str) -> dict[str, Any]:
    """The source's config, in a form that transformers 4 and 5 read alike."""
    stale = ("auto_map", "_name_or_path", "transformers_weights", "tokenizer_class")
    config = {name: value for name, value in source.config.items() if name not in stale}
    config |= {"architectures": [model_class], "dtype": dtype, "torch_dtype": dtype}
    config["tie_word_embeddings"] = source.arch.tied
    # Version 4 knows only the older keys, and without them takes its defaults in silence. Version 5 reads both forms.
    if (rope := config.get("rope_parameters")) and not config.get("rope_scaling"):
        rope = dict(rope.get("full_attention", rope))
        config |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        config["rope_scaling"] = None if rope.get("rope_type", rope.get("type", "default")) == "default" else rope
    return config | source.family.export_fields(config, source.arch)
