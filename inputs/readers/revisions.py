"""Parses the names of data sets on the hub, and finds the commits that they stand for."""

import logging
import re
from typing import NamedTuple

from ... import hosts
from ...errors import UserError

log = logging.getLogger(__name__)
_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@([^:@]+))?(?::([^/@]+))?(?:@([^:@]+))?")


class HubName(NamedTuple):
    repository: str
    config: str | None
    revision: str | None


def parse_hub_name(source: str) -> HubName | None:
    """Returns the parts of org/name[:config][@revision], whose last two may swap places, or None for another text."""
    match = _NAME.fullmatch(source)
    if match is None:
        return None
    repository, revision_before, config, revision_after = match.groups()
    if revision_before and revision_after:
        return None
    return HubName(repository=repository, config=config, revision=revision_before or revision_after)


def resolve_commit(name: HubName, key: str) -> str | None:
    """Returns the commit that the name stands for now, or None with HF_HUB_OFFLINE. Every host must call it.

    Only the first host asks, since a branch may move between two requests.
    """
    commit, failure = hosts.gather(_ask_hub(name) if hosts.is_first() else None)[0]
    if failure:
        raise UserError(
            f"{key}: {name.repository} is no local path, and the hub did not give its revision"
            f" {name.revision or 'main'} ({failure}). Check the name and the network, or set HF_HUB_OFFLINE=1 to read"
            " a cached copy."
        )
    if commit:
        log.info("%s: %s is pinned to the commit %s.", key, name.repository, commit)
    else:
        log.warning("%s: offline, %s is the latest cached copy, whichever revision that is.", key, name.repository)
    return commit


def _ask_hub(name: HubName) -> tuple[str | None, str]:
    """Returns the commit, and the cause of a failure, which the other hosts must learn too."""
    import huggingface_hub

    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return None, ""
    try:
        return huggingface_hub.HfApi().dataset_info(name.repository, revision=name.revision, timeout=60).sha, ""
    except Exception as error:  # the client lets its transport's errors through
        return None, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
