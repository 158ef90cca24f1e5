"""A model from any source: a hub id, a Hugging Face or PEFT folder, a run folder, a converted folder, or a preset."""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import storage
from ..configs.loading import plain
from ..configs.presets import PRESETS
from ..errors import UserError, check_choice, suggest
from ..kernels.quant_formats import Format
from ..layers.architecture import Architecture
from ..layers.decoder import Decoder
from ..layers.lora import Lora, rows_name
from ..layers.parameters import Params, Spec, initialize, specs
from ..layers.quantized import Quantized, load_quantized
from . import derived, file_fingerprints, peft
from .checkpoint_parts import CheckpointWeights
from .checkpoints import COMMITTED, keep_step, ranked_steps, read_record, saved_steps
from .family import Family, Fields, read_architecture
from .hub import Repository, locate, read_json, write_json
from .mapping import MappedWeights, Weights, links
from .safetensors_io import ADAPTER_FILES, MODEL_FILES, LazyTensor, has_weights, open_tensors
from .vocabulary import TOKEN_MATRICES, TOKEN_WEIGHTS, Resized, read_rows

FORMAT = 1  # of run folders and converted folders
BASE_FORMATS = "base_formats.json"  # in a PEFT folder of ours: how its base was quantized in training
_TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Adapter:
    lora: Lora
    base: "ModelSource"
    base_name: str  # as the adapter records it
    weights: Weights | None = None  # None where they are in the source's checkpoint


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """Opening one reads its small files only. The weights are fetched when they are first used."""

    name: str
    config: dict[str, Any]  # Hugging Face's config.json, kept whole so that an export loses no field
    generation_config: dict[str, Any]
    family: Family
    arch: Architecture
    repository: Repository | None = None  # None for a preset
    ours: bool = False  # a run folder or converted folder
    adapter: Adapter | None = None
    formats: Mapping[str, Format] = dataclasses.field(default_factory=dict)  # as stored; in an adapter, as trained on
    edits: tuple[Callable[[Weights], Weights], ...] = ()
    step: int | None = None  # of a run: the one that was named, or its latest when it was opened
    without_heads: "ModelSource | None" = None  # what is stored, where `with_fields` has added heads
    resized_from: "ModelSource | None" = (
        None  # what is stored, where `with_vocabulary` has changed the number of tokens
    )
    tokens_to_train: tuple[int, ...] = ()  # new or never learned, so an adapter on this model must train their rows

    @functools.cached_property
    def specs(self) -> dict[str, Spec]:
        return specs(Decoder(self.arch))

    @property
    def identity(self) -> str:
        """A name that finds these very files from anywhere: a whole path, or a hub id with its commit."""
        if self.repository is None or self.repository.bucket:
            return self.name
        folder, at = self.repository.folder, "" if self.step is None else f"@{self.step}"
        if self.repository.remote:
            return f"{self.name.partition('@')[0]}@{folder.name}"
        return f"{storage.absolute(folder)}{at}"

    @property
    def files(self) -> file_fingerprints.Files:
        """The files by which a change to this source is noticed. A hub model has none, as its commit vouches for it."""
        if self.repository is None or self.repository.remote:
            return {}
        if self.ours:
            return file_fingerprints.checkpoint_files(self.repository.folder, self._saved_step)
        return file_fingerprints.matching_files(self.repository.bucket or self.repository.folder)

    @functools.cached_property
    def weights(self) -> Weights:
        """As plain matrices: dequantized, and with an adapter merged in."""
        if self.adapter:
            stored_as = jnp.bfloat16 if self.formats else np.float32  # the base has far fewer than 16 bits
            weights = derived.merged(self.parts, self.specs, self.adapter.lora, stored_as)
        elif self.resized_from:
            weights = Resized(self.resized_from.weights, self.resized_from.arch.vocab_size, self.arch.vocab_size)
        else:
            weights = derived.dequantized(self._stored, self.specs, self.formats) if self.formats else self._stored
        return functools.reduce(lambda weights, edit: edit(weights), self.edits, weights)

    @functools.cached_property
    def parts(self) -> Weights:
        """An adapter's own weights, over its base's as it was trained on them."""
        assert self.adapter is not None
        base, lora = self.adapter.base, self.adapter.lora
        own = frozenset([*lora.specs(self.specs), *lora.whole])
        tied = {"head.weight": "embed.weight"} if base.arch.tied else {}
        parts = derived.Overlaid(self.adapter.weights or self._stored, own, base.weights, tied)
        formats = {name: format for name, format in self.formats.items() if base.formats.get(name) != format}
        return derived.rounded(parts, self.specs, formats) if formats else parts

    @property
    def token_rows(self) -> dict[str, tuple[int, ...]]:
        """The rows of the embedding and the head that an adapter trains: its own so far, and `tokens_to_train`."""
        own = dict(self.adapter.lora.tokens) if self.adapter else {}
        rows = {name: (*own.get(name, ()), *self.tokens_to_train) for name in TOKEN_MATRICES if name in self.specs}
        return {name: tuple(dict.fromkeys(ids)) for name, ids in rows.items() if ids}

    def with_vocabulary(self, size: int) -> "ModelSource":
        """Returns this model with `size` rows in its embedding and head. New ones are the mean of the stored ones."""
        assert not self.without_heads and not self.edits, "the vocabulary is changed first"
        stored = self.resized_from or self
        if size in (self.arch.vocab_size, stored.arch.vocab_size):
            return self if size == self.arch.vocab_size else stored
        if adapter := stored.adapter:
            own = Resized(adapter.weights or stored._stored, stored.arch.vocab_size, size)
            adapter = dataclasses.replace(adapter, base=adapter.base.with_vocabulary(size), weights=own)
        config, arch = stored.config | {"vocab_size": size}, dataclasses.replace(stored.arch, vocab_size=size)
        return dataclasses.replace(stored, config=config, arch=arch, adapter=adapter, resized_from=stored)

    def edited(self, edit: Callable[[Weights], Weights]) -> "ModelSource":
        return dataclasses.replace(self, edits=(*self.edits, edit))

    def with_fields(self, fields: Mapping[str, Any]) -> "ModelSource":
        """With changes to config.json that give it other heads. Those that it lacked load as random weights."""
        if (arch := read_architecture(config := self.config | dict(fields), self.name)[1]) == self.arch:
            return dataclasses.replace(self, config=config) if fields else self
        formats = {name: format for name, format in self.formats.items() if name in specs(Decoder(arch))}
        return dataclasses.replace(self, config=config, arch=arch, formats=formats, without_heads=self)

    def load(self, like: Params, seed: int = 0, layers: range | None = None) -> Params:
        """The weights in the dtypes, formats and shardings of `like`. Only this process's shards are read.

        `layers` takes that part of each weight's leading axis.
        """
        if self.repository is None:
            params = initialize(self.specs, like, seed)
            return {name: each[layers.start : layers.stop] for name, each in params.items()} if layers else params
        if self.without_heads:
            return self._with_new_heads(self.without_heads.load, like, seed, layers)
        self._verify_together(like)
        params = {}
        for name, each in like.items():
            changed = self.adapter or self.edits or (self.resized_from and name in TOKEN_WEIGHTS)
            stored = None if changed else self.formats.get(name)
            if (
                isinstance(each, Quantized)
                and stored
                and stored == dataclasses.replace(each.format, int8_activations=stored.int8_activations)
            ):
                parts = {part: _load(self._stored, f"{name}.{part}", one, layers) for part, one in each.parts.items()}
                params[name] = dataclasses.replace(each, parts=parts)
            else:
                params[name] = _load(self.weights, name, each, layers)
        return params

    def load_apart(self, like: Params, seed: int = 0, layers: range | None = None) -> Params:
        """As `load`, but an adapter is not merged, and `like` may name its factors."""
        if self.adapter is None:
            return self.load(like, seed, layers)
        if rows := self._load_rows(like):
            return rows | self.load_apart({name: each for name, each in like.items() if name not in rows}, seed, layers)
        if self.without_heads:
            return self._with_new_heads(self.without_heads.load_apart, like, seed, layers)
        self._verify_together(like)
        base, whole = self.adapter.base, self.adapter.lora.whole
        theirs = {name: each for name, each in like.items() if name in base.specs and name not in whole}
        own = {name: _load(self.parts, name, each, layers) for name, each in like.items() if name not in theirs}
        return own | base.load(theirs, seed, layers)

    def describe_in(
        self,
        folder: Path,
        settings: dict[str, Any],
        formats: Mapping[str, Format] | None = None,
        lora: Lora | None = None,
    ) -> None:
        """Makes `folder` one of ours, for this model. With a checkpoint and a tokenizer, it is itself a source.

        With `lora`, its checkpoints hold an adapter for this source or for its base.
        """
        if formats:
            settings = settings | {"formats": formats_as_json(formats)}
        if lora:
            base = self.adapter.base if self.adapter else self
            base = base.resized_from or base
            settings = settings | {"base_vocab_size": base.arch.vocab_size}
            base = base._kept_for(folder)
            mark = file_fingerprints.mark(base.files)
            settings = settings | {"adapter": dataclasses.asdict(lora), "base": base.identity, "base_mark": mark}
        write_json(folder / "config.json", {"meshlm_format": FORMAT, **settings})  # first: it marks the rest as ours
        write_json(folder / "model" / "config.json", self.config)
        write_json(folder / "model" / "generation_config.json", self.generation_config)

    def _kept_for(self, adapter: Path) -> "ModelSource":
        """Returns this source, once its run can no longer delete the step; or a copy, if that run is not writable."""
        if self.repository is None or self.step is None:
            return self
        folder, copy = self.repository.folder, adapter / "base"
        try:
            keep_step(folder, self.step, f"The adapter {storage.absolute(adapter)} was trained on this step.")
        except OSError as error:
            log.info("%s cannot be told to keep step %d (%s), so it is copied to %s.", folder, self.step, error, copy)
            if not is_ours(adapter):  # else a kill during the copy would leave a folder that passes for another's
                write_json(adapter / "config.json", {"meshlm_format": FORMAT})
            storage.remove(copy)
            step = f"checkpoints/{self.step}"
            for file in storage.find(folder / step):
                if not (name := str(file).removeprefix(f"{folder}/")).startswith(f"{step}/optimizer/"):
                    storage.copy_file(file, copy / name)
            for name in ("model", "tokenizer"):
                storage.copy(folder / name, copy / name)
            storage.write(copy / step / COMMITTED, b"")
            settings = {"meshlm_format": FORMAT, "formats": formats_as_json(self.formats)}
            write_json(copy / "config.json", settings)
            return open_source(str(copy))
        if self.step not in saved_steps(folder):
            raise UserError(f"{folder} has just deleted its step {self.step}. Run the command again.")
        return self

    def _load_rows(self, like: Params) -> Params:
        """Loads those of `token_rows` that `like` names."""
        params = {}
        for weight, ids in self.token_rows.items():
            if (name := rows_name(weight)) in like:
                rows: Any = read_rows((self.without_heads or self).weights, weight, ids).astype(like[name].dtype)
                params[name] = jax.make_array_from_callback(rows.shape, like[name].sharding, rows.__getitem__)
        return params

    def _verify_together(self, like: Params) -> None:
        """Lets the hosts divide the reading of an older checkpoint, where they all load it."""
        if all(each.sharding.is_fully_addressable for each in jax.tree.leaves(like)):
            return
        for source in (self, *([self.adapter.base] if self.adapter else [])):
            if source.ours and isinstance(source._stored, CheckpointWeights):
                source._stored.verify_item_sum(on_all_hosts=True)

    def _with_new_heads(self, load: Callable[..., Params], like: Params, seed: int, layers: range | None) -> Params:
        assert self.without_heads is not None
        new = {name: each for name, each in like.items() if name in self.specs.keys() - self.without_heads.specs.keys()}
        stored = {name: each for name, each in like.items() if name not in new}
        return load(stored, seed, layers) | (initialize(self.specs, new, seed) if new else {})

    @functools.cached_property
    def _stored(self) -> Weights:
        if self.repository is None:
            raise UserError(f"The preset {self.name} has no weights. Give a model with --model or model.source.")
        if self.resized_from:
            return self.resized_from._stored
        if not self.ours:
            return MappedWeights(self._tensors(self.repository), self.family, self.arch, self.name)
        return CheckpointWeights(self.repository.folder, self._saved_step)

    @property
    def _saved_step(self) -> int:
        assert self.repository is not None
        if not (steps := saved_steps(self.repository.folder)):
            raise UserError(f"The run {self.name} has not saved a checkpoint yet.")
        return steps[-1] if self.step is None else self.step

    def _tensors(self, repository: Repository) -> dict[str, LazyTensor]:
        tensors = open_tensors(repository, re.compile(self.family.ignored).fullmatch)
        names = {link.names[0]: link.tensor for link in links(self.family, self.arch.body)}
        embed = names["embed.weight"]
        body, _, bare = embed.partition(".")
        if bare in tensors:  # saved from the body's class, as GPT-2 was
            tensors = {f"{body}.{name}": tensor for name, tensor in tensors.items()}
        if self.arch.tied:  # some checkpoints store the tied head too
            head = tensors.pop(names["head.weight"], None)
            if head and not np.array_equal(head.read(), tensors.setdefault(embed, head).read()):
                raise UserError(
                    f"{self.name}: config.json ties the head to the embedding, but {names['head.weight']} differs from"
                    f' {embed}. Set "tie_word_embeddings": false there to use both.'
                )
        return tensors


def formats_as_json(formats: Mapping[str, Format]) -> dict[str, Any]:
    return {name: dataclasses.asdict(format) for name, format in formats.items()}


def _load(weights: Weights, name: str, like: Any, layers: range | None) -> Any:
    def read(index: Any, dtype: Any) -> np.ndarray:
        if layers:
            chosen = layers[index[0]]
            index = (slice(chosen.start, chosen.stop), *index[1:])
        return weights.read(name, index, np.dtype(dtype))

    if layers:
        like = jax.tree.map(lambda each: each.update(shape=(len(layers), *each.shape[1:])), like)
    if isinstance(like, Quantized):
        return load_quantized(like, functools.partial(read, dtype=np.float32))
    return jax.make_array_from_callback(like.shape, like.sharding, lambda at: read(at, like.dtype)).block_until_ready()


def open_source(
    source: str, key: str = "model.source", base: ModelSource | None = None, as_base: bool = False
) -> ModelSource:
    """`base` stands in for the one that an adapter names. `as_base` ignores an adapter beside a whole model's files."""
    if not source:
        raise UserError(f"{key} is not set. Give a hub id or a folder with --model.")
    run, step = split_step(source, key)
    if step is not None:
        return dataclasses.replace(open_source(run, key, base), name=source, step=step)
    repository = locate(source, key)
    ours = is_ours(repository.folder)
    if not ours and repository.fetch([peft.CONFIG]):
        has_model = (repository.folder / "config.json").exists() and has_weights(repository, MODEL_FILES)
        if not has_model or (not as_base and has_weights(repository, ADAPTER_FILES)):
            if has_model and not repository.remote:  # transformers then takes the folder's model for the base
                log.info("%s holds a model and an adapter, which is applied to it, as in transformers.", source)
                base = base or open_source(source, key, as_base=True)
            return _open_peft(repository, base)
    folder = repository.folder / "model" if ours else repository.folder
    config = read_json(folder / "config.json")
    family, arch = read_architecture(config, f"{source}/config.json")
    repository.fetch(["generation_config.json"])
    if (folder / "generation_config.json").exists():
        generation = read_json(folder / "generation_config.json")
    else:
        generation = {name: config[name] for name in _TOKEN_FIELDS if config.get(name) is not None}

    record = read_json(repository.folder / "config.json") if ours else {}
    formats = {name: Format(**fields) for name, fields in record.get("formats", {}).items()}
    adapter = None
    if fields := record.get("adapter"):
        lora = Lora.from_json(fields)
        place = f'"base" in {source}/config.json'
        opened = base or _open_base(record["base"], place)
        stands_in = base is not None and base.identity != record["base"]
        if not stands_in and not _is_unchanged(opened, record["base_mark"]):
            raise UserError(
                f"{source} is an adapter for {opened.name}, whose files have changed."
                f" Restore them, or set {place} to a copy."
            )
        if opened.arch.vocab_size == record.get("base_vocab_size"):
            opened = opened.with_vocabulary(arch.vocab_size)
        if opened.arch.body != arch.body:
            raise UserError(f"{key}: {source} is an adapter for {record['base']}, and does not fit {opened.name}.")
        adapter = Adapter(lora, opened, record["base"])
    # A run may go on saving. Its step is fixed here, so that the weights, the identity and the mark are of one step.
    step = max(saved_steps(repository.folder), default=None) if "fingerprints" in record else None
    return ModelSource(source, config, generation, family, arch, repository, ours, adapter, formats, step=step)


def split_step(source: str, key: str) -> tuple[str, int | None]:
    """Returns the run and the step that RUN@STEP or RUN@best stands for now, and any other source with None."""
    run, _, step = source.rpartition("@")
    if re.fullmatch(r"\d+|best", step) and run and is_ours(storage.path(run, key)):
        return run, _find_step(run, step, key)
    return source, None


def _find_step(run: str, step: str, key: str) -> int:
    steps = ranked_steps(folder := storage.path(run, key))
    if step == "best" and steps and "score" in read_record(folder, steps[0]):
        return steps[0]
    if step == "best" or int(step) not in steps:
        lacks = "was not saved with checkpoint.best" if step == "best" else f"has no step {step}"
        raise UserError(f"{key}: {run} {lacks}. Its steps are {sorted(steps)}.")
    return int(step)


def _open_peft(repository: Repository, base: ModelSource | None) -> ModelSource:
    config = Fields(read_json(repository.folder / peft.CONFIG), f"{repository.name}/{peft.CONFIG}")
    name = config.get("base_model_name_or_path", "") + (
        f"@{revision}" if (revision := config.get("revision", "")) else ""
    )
    base = base or _open_base(name, f"base_model_name_or_path in {config.place}")
    tensors = peft.open_adapter(repository, config)
    base = base.with_vocabulary(peft.vocab_size(repository, config, tensors, base.family, base.arch))
    headed = base.with_fields(base.family.reward_fields) if config.get("task_type", "") == "SEQ_CLS" else base
    arch, lora, weights = peft.read_peft(config, tensors, base.family, headed.arch, lambda: base.weights)
    if arch.scores and not base.arch.scores and "score.weight" not in lora.whole:
        raise UserError(f"{repository.name} is a reward adapter, but neither it nor its base has score.weight.")
    recorded = read_json(files[0]) if (files := repository.fetch([BASE_FORMATS])) else {}
    formats = {**base.formats, **{weight: Format(**fields) for weight, fields in recorded.items()}}
    return dataclasses.replace(
        base,
        name=repository.name,
        config=headed.config | {"tie_word_embeddings": arch.tied},
        arch=arch,
        repository=repository,
        ours=False,
        resized_from=None,
        adapter=Adapter(lora, base, name, weights),
        formats={name: format for name, format in formats.items() if name in headed.specs.keys() - set(lora.whole)},
    )


def _open_base(name: str, place: str) -> ModelSource:
    try:
        base = open_source(name, place, as_base=True)
    except RecursionError:
        raise UserError(f"{place} leads back to the adapter itself.") from None
    if base.adapter:
        raise UserError(f"{place} is {name}, which is itself an adapter. Merge that one with convert.py.")
    return base


def _is_unchanged(source: ModelSource, mark: file_fingerprints.Mark | str) -> bool:
    if not isinstance(mark, str):
        return file_fingerprints.is_unchanged(source.files, mark)
    if not mark or source.repository is None:  # older runs have none for the hub or a bucket
        return True
    folder = source.repository.folder
    step = folder / "checkpoints" / str(source.step) / "_CHECKPOINT_METADATA"
    return mark in map(file_fingerprints.sampled_mark, [folder, step])  # the base was given as RUN, or as RUN@STEP


def open_preset(name: str, fields: Mapping[str, Any] | None = None) -> ModelSource:
    """`fields` change its config.json."""
    check_choice("model.preset", name, PRESETS)
    config = PRESETS[name] | plain(fields or {})
    family, arch = read_architecture(config, f"the preset {name}" + (" with model.fields" if fields else ""))
    for field in config.keys() - PRESETS[name].keys() - set(_TOKEN_FIELDS):
        try:  # the family reads a field if it minds nonsense there
            unread = read_architecture(config | {field: object()}, "")[1] == arch
        except (UserError, TypeError, AttributeError):
            unread = False
        if unread and not isinstance(config[field], bool):
            raise UserError(f"model.fields: {name} has no field {field}.{suggest(field, PRESETS[name])}")
    return ModelSource(name, config, {field: config[field] for field in _TOKEN_FIELDS if field in config}, family, arch)


def is_ours(folder: Path) -> bool:
    """Whether this is a run folder or a converted folder."""
    file = folder / "config.json"
    version = read_json(file).get("meshlm_format") if file.exists() else None
    if version is not None and version != FORMAT:
        raise UserError(f"{folder} has format {version}, and this meshlm reads format {FORMAT}. Upgrade meshlm.")
    return version is not None
