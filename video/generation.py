"""Generates video, with classifier-free guidance (arXiv 2207.12598). A code is drawn from the logits

    uncaptioned + guidance · (captioned − uncaptioned)

The clip with its caption and the clip without are two sequences in the engine's cache, and get the same codes.
"""

import functools
import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import UserError
from ..serving.engine.config import EngineConfig
from ..serving.engine.request import Sampling
from ..serving.engine.runner import Runner
from ..serving.engine.sampler import Slots, sample, slot_of
from ..serving.engine.scheduler import Limits, Scheduler, Sequence
from ..serving.engine.sizing import size_engine
from ..serving.engine.weights import ServedWeights
from ..weights.sources import open_source
from ..weights.tokenizer_files import open_tokenizer
from .clips import Vocabulary
from .files import WRITTEN, need_av, write_video


class VideoModel:
    """A clip is its codes, as [frames, codes of a frame]. The weights load when the first one is generated."""

    def __init__(self, config: EngineConfig, devices: list[jax.Device] | None = None):
        self._config, self._devices, self._source = config, devices, open_source(config.model.source)
        arch = self._source.arch
        if not arch.vision_codes:
            raise UserError(f"{self._source.name} has no vision head. Train it with objective.name=video.")
        if config.serve.backend != "jax":
            raise UserError("Video needs serve.backend=jax.")
        tokenizer = open_tokenizer(config.tokenizer, self._source)
        self.vocabulary = Vocabulary(tokenizer, arch.vocab_size, arch.vision_codes - 2, arch.frame_codes)

    def generate(
        self, caption: str, frames: int, sampling: Sampling, guidance: float = 1.0, start: np.ndarray | None = None
    ) -> np.ndarray:
        """The frames of `start`, and `frames` more. Of `sampling`, the temperature, the filters and the seed count."""
        vocabulary, size = self.vocabulary, self.vocabulary.frame_codes
        if not 0 <= guidance < math.inf:
            raise UserError(f"The guidance is {guidance}; it must be 0 or more.")
        start = np.zeros((0, size), int) if start is None else start
        captions = [caption, ""] if caption and guidance != 1 else [caption]
        prompts, added = [vocabulary.prompt(each, start) for each in captions], frames * (size + 1)
        sequences = [Sequence(id, each, len(each), len(each) + added, sampling) for id, each in enumerate(prompts)]
        scheduler = self._schedule(sequences)
        plain = Sampling(None, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, seed=sampling.seed)
        slots = jax.tree.map(lambda one: jnp.asarray(one[None]), slot_of(plain, [], 0, 1))
        codes = start.ravel().tolist()
        for _ in range(frames * size):
            logits = self._logits(scheduler, sequences)
            codes.append(int(_draw(logits[0], logits[-1], guidance, slots, len(codes), vocabulary.codes)))
            # A frame's length is known, so its end is not left to the model.
            ids = [vocabulary.first_code + codes[-1]] + [vocabulary.end_of_frame] * (len(codes) % size == 0)
            for sequence in sequences:
                sequence.tokens += ids
        return np.reshape(codes, (-1, size))

    def read(self, file: Path, most: int | None = None) -> np.ndarray:
        """The first `most` frames of a video file, or of JSON as `write` makes it."""
        if file.suffix.lower() != ".json":
            return self.vocabulary.read(file, most)
        try:
            saved = json.loads(file.read_bytes())
            return self.vocabulary.check(saved.get("codes") if isinstance(saved, dict) else saved)[:most]
        except (ValueError, UserError) as error:
            raise UserError(f"{file}: {error}") from error

    def check_output(self, file: Path) -> None:
        if (kind := file.suffix.lower()) not in (*WRITTEN, ".json") or file.is_dir():
            raise UserError(f"The output must be a .gif, .mp4 or .json file, not {str(file)!r}.")
        if kind in WRITTEN:
            if self.vocabulary.tokenizer.frames is None:
                raise UserError("This model's codes are an outside tokenizer's. Write them to a .json file for it.")
            need_av()
        file.parent.mkdir(parents=True, exist_ok=True)

    def write(self, file: Path, clip: np.ndarray, caption: str) -> None:
        """JSON holds a row as training takes it."""
        self.check_output(file)
        if file.suffix.lower() in WRITTEN and (frames := self.vocabulary.tokenizer.frames):
            write_video(file, frames.decode(clip), frames.fps)
        else:
            file.write_text(json.dumps({"caption": caption, "codes": clip.tolist()}) + "\n")

    @functools.cached_property
    def _engine(self) -> tuple[Runner, Limits, int]:
        weights, arch = ServedWeights(self._config, self._source), self._source.arch
        devices = self._devices or jax.local_devices()
        programs, like, longest = size_engine(self._config, arch, arch.vocab_size, devices, None, weights.formats)
        return Runner(programs, weights, like, longest), programs.limits._replace(draft_tokens=0), longest

    def _schedule(self, sequences: list[Sequence]) -> Scheduler:
        _, limits, longest = self._engine
        if sequences[0].limit > longest:
            raise UserError(
                f"The caption and the frames take {sequences[0].limit} tokens, and a sequence may have {longest}."
                " Ask for fewer frames, or raise serve.max_length."
            )
        scheduler = Scheduler(limits, self._source.arch.rope_length)
        pages = sum(math.ceil(each.limit / limits.page_size) for each in sequences)
        if len(sequences) > limits.sequences or pages > scheduler.pages.free:
            raise UserError("Guidance runs two sequences at a time. Raise serve.max_sequences or serve.cache_bytes.")
        scheduler.waiting += sequences
        return scheduler

    def _logits(self, scheduler: Scheduler, sequences: list[Sequence]) -> list[np.ndarray]:
        """Of each sequence's next code. A long prompt takes several steps, while the other sequence waits."""
        found: dict[int, np.ndarray] = {}
        while len(found) < len(sequences):
            if chunks := scheduler.schedule():
                ready = [chunk.sequence for chunk in chunks if chunk.samples]
                for sequence, logits in zip(ready, self._engine[0].code_logits(chunks), strict=True):
                    found[sequence.id], sequence.pending = logits, 0
        return [found[sequence.id] for sequence in sequences]


@functools.partial(jax.jit, static_argnums=5)
def _draw(captioned: jax.Array, bare: jax.Array, guidance: float, slots: Slots, number: int, codes: int) -> jax.Array:
    logits, first = bare + guidance * (captioned - bare), jnp.zeros(1, int)
    return sample(logits[None], slots, first, first + number, first - 1, codes)[1].token[0]
