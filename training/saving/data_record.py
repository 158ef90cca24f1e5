"""What a run records of its data, so that it reads the same examples when it resumes."""

import dataclasses
import datetime
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import hosts, storage
from ...inputs.readers.revisions import resolve_commit
from ...inputs.readers.shards import hub_name
from ...inputs.sources import DataSource
from ...inputs.streams import Stream
from ...inputs.survey import count_examples


class DataRecord:
    """Every host must make the same calls, since the hosts agree on each new entry."""

    def __init__(self, saved: Mapping[str, Any] | None = None, folder: Path | None = None):
        """`saved` is the config.json of the run in `folder`. Without it, this is a new run's record."""
        self._saved, self._folder = saved or {}, folder
        self._counts: dict[str, int] = dict(self._saved.get("counts", {}))  # examples in an epoch, by config key
        self._commits: dict[str, str] = dict(self._saved.get("commits", {}))  # by org/name@revision
        self._first_version = self._saved.get("first_version_data", list(self._saved.get("fingerprints", {})))

    def as_json(self) -> dict[str, Any]:
        return {
            "counts": self._counts,
            "commits": self._commits,
            "date": self.date,
            "first_version_data": self._first_version,
        }

    def is_first_version(self, key: str) -> bool:
        """Returns whether version 0.1 began the run on this data, which then has no splits and keeps blank rows."""
        return ("data.eval" if key == "data.eval" else "data.train") in self._first_version

    @functools.cached_property
    def date(self) -> str:
        """The day on which the run began, which its chat template takes for today."""
        day = datetime.date.today()
        if self._saved and self._folder and "date" not in self._saved:
            # Version 0.1 did not record it, but wrote the tokenizer on that day.
            written = self._folder / "tokenizer" / "tokenizer_config.json"
            day = datetime.date.fromtimestamp(storage.modified(written)) if written.exists() else day
        return hosts.gather(self._saved.get("date", day.isoformat()))[0]

    def count_examples(self, stream: Stream) -> int:
        """Returns the examples in one epoch of a stream, which a run counts once."""
        if (key := stream.source.key) not in self._counts:
            self._counts[key] = count_examples(stream)
        return self._counts[key]

    def pin(self, source: DataSource) -> DataSource:
        """Returns the source as the run first saw it: a hub data set at that commit."""
        if self.is_first_version(source.key):
            # Nor is such a run pinned now: `datasets` may state other sizes for a commit, and so another fingerprint.
            return dataclasses.replace(source, options=dataclasses.replace(source.options, splits=False))
        if not isinstance(source.source, str) or not (name := hub_name(source.source)):
            return source
        key = f"{name.repository}@{name.revision or 'main'}"
        if key not in self._commits and (commit := resolve_commit(name, source.key)):
            self._commits[key] = commit
        return dataclasses.replace(source, commit=self._commits.get(key, ""))
