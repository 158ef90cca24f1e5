"""The frozen reference: a second model on the devices, or its log-probabilities, computed once."""

import logging

import numpy as np

from ..layers.parameters import Params
from ..weights.checkpoints import Checkpoints
from .feed import Feed
from .job import Job

log = logging.getLogger(__name__)


def load_reference(job: Job) -> Params | None:
    """The weights that must stay in memory, if any. Call it before loading the policy, for the lower peak."""
    program, like = job.program, job.program.reference_like
    if job.reference is None or not like:
        return None
    if not program.precomputes:
        return job.reference.load(like, job.config.seed)
    params = None if job.folder.step else job.reference.load(like, job.config.seed)
    for key, feed in job.feeds.items():
        if params is None:
            feed.reference = np.load(job.folder.path / "reference" / f"{key}.npy")
        else:
            log.info("Scoring the %d examples of %s with the reference.", len(feed.examples), key)
            feed.reference = _score(job, params, feed)
    return None


def save_reference(job: Job, params: Params | None) -> None:
    """Keeps the reference in the run folder, so that resuming does not depend on its source staying as it was."""
    if job.reference is None:
        return
    folder = job.folder.path / "reference"
    job.reference.describe_in(folder, {})
    for key, feed in job.feeds.items():
        if feed.reference is not None:
            np.save(folder / f"{key}.npy", feed.reference)
    if params is not None:
        checkpoints = Checkpoints(folder)
        checkpoints.save(0, params=params)
        checkpoints.close()


def _score(job: Job, params: Params, feed: Feed) -> np.ndarray:
    scores = np.zeros((len(feed.examples), job.program.objective.sequences), np.float32)
    for work in feed.steps():
        parts = [job.program.score_reference(params, batch) for batch in work.microbatches]
        scores[work.numbers] = np.sum(parts, axis=0)[: len(work.numbers)]
    return scores
