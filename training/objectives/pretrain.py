"""Pretraining: the next token's negative log-likelihood, on documents that are joined and cut into full rows."""

import dataclasses

from ...configs.base import Config
from ..objective import DataOptions, Objective
from . import sft


def build(config: Config) -> Objective:
    """Returns the SFT objective, with the data read as documents."""
    return dataclasses.replace(sft.build(config), data=DataOptions(joins_documents=True))
