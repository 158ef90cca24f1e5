"""The frozen reference: a second model on the devices, or its log-probabilities, computed once."""

import contextlib
import io
import logging
from pathlib import Path

import numpy as np

from .. import hosts, storage
from ..errors import UserError
from ..layers.parameters import Params
from ..layers.quantized import Quantized
from ..weights.checkpoints import Checkpoints
from ..weights.converted import stored_arrays
from .feed import Feed
from .job import Job
from .step import Fixed

log = logging.getLogger(__name__)


def load_fixed(job: Job, with_frozen: bool = True) -> Fixed:
    """The weights that stay in memory and do not train. Call it before loading the policy, for the lower peak."""
    program, like, seed = job.program, job.program.reference_like, job.config.seed
    adapts = program.policy.forms.lora is not None
    frozen = (job.source.load_apart if adapts else job.source.load)(program.frozen_like, seed) if with_frozen else {}
    if job.reference is None or program.reference is None or like is None:
        return Fixed(frozen)
    load = job.reference.load_apart if adapts and program.reference.forms.frozen else job.reference.load
    if not program.precomputes:
        return Fixed(frozen, load(like, seed))
    params = None if job.folder.step else frozen | load(like, seed)
    for key, feed in job.feeds.items():
        if params is None:
            feed.reference = _read_scores(job.folder.path / "reference" / f"{key}.npy")
        else:
            log.info("Scoring the %d examples of %s with the reference.", len(feed.examples), key)
            feed.reference = _score(job, params, feed)
    return Fixed(frozen)


def save_reference(job: Job, params: Params | None, cleanup: contextlib.ExitStack) -> Checkpoints | None:
    """Keeps the reference in the run folder, so that resuming does not depend on its source staying as it was.

    Returns the checkpoints that write its weights in the background, if it has any.
    """
    if (reference := job.reference) is None:
        return None
    folder = job.folder.path / "reference"
    formats = {name: each.format for name, each in (params or {}).items() if isinstance(each, Quantized)}

    def describe() -> None:
        reference.describe_in(folder, {}, formats)
        for key, feed in job.feeds.items():
            if feed.reference is not None:
                np.save(data := io.BytesIO(), feed.reference)
                storage.write(folder / f"{key}.npy", data.getvalue())

    hosts.on_first(describe)
    if not params:
        return None
    checkpoints = cleanup.enter_context(contextlib.closing(Checkpoints(folder)))
    checkpoints.save(0, params=stored_arrays(params))
    return checkpoints


def _read_scores(file: Path) -> np.ndarray:
    try:
        return np.load(io.BytesIO(file.read_bytes()))
    except (FileNotFoundError, EOFError, ValueError) as error:
        raise UserError(f"{file} cannot be read, and the run cannot go on without it. Copy it back.") from error


def _score(job: Job, params: Params, feed: Feed) -> np.ndarray:
    scores = np.zeros((len(feed.examples), job.program.objective.sequences), np.float32)
    assert feed.order is not None
    for work in feed.steps(0, feed.order.steps_per_epoch):  # however long the run is
        parts = [job.program.score_reference(params, batch) for batch in work.microbatches]
        scores[work.numbers] = np.sum([hosts.fetch(part) for part in parts], axis=0)[: len(work.numbers)]
    return scores
