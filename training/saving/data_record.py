"""What a run records of its data, so that it reads the same examples when it resumes."""

import dataclasses
import datetime
import functools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ... import hosts, storage
from ...inputs.readers.revisions import resolve_commit
from ...inputs.readers.shards import hub_name
from ...inputs.sources import DataSource
from ...inputs.streams import Stream
from ...inputs.survey import count_examples


class DataRecord:
    """Keeps a run's date, the sizes of its streams, and the commits of its hub data sets.

    Every host must make the same calls, since the hosts agree on each new entry.
    """

    def __init__(
        self,
        saved: Mapping[str, Any] | None = None,
        folder: Path | None = None,
        begun_by_version_0_1: Collection[str] = (),
    ):
        """`saved` is the config.json of the run in `folder`. Without it, this is a new run's record."""
        self._saved = saved or {}
        self._folder = folder
        self._begun_by_version_0_1 = begun_by_version_0_1
        self._counts: dict[str, int] = dict(self._saved.get("counts", {}))  # examples in an epoch, by config key
        self._commits: dict[str, str] = dict(self._saved.get("commits", {}))  # by org/name@revision

    def as_json(self) -> dict[str, Any]:
        """Returns this record's entries in config.json."""
        return {"counts": self._counts, "commits": self._commits, "date": self.date}

    def is_from_version_0_1(self, key: str) -> bool:
        """Returns whether version 0.1 began the run on the source `key`. See `version_0_1.py`."""
        part = "data.eval" if key == "data.eval" else "data.train"  # a mixture's sources are training data too
        return part in self._begun_by_version_0_1

    @functools.cached_property
    def date(self) -> str:
        """The day on which the run began, which its chat template takes for today."""
        day = datetime.date.today()
        if self._saved and self._folder and "date" not in self._saved:
            # Version 0.1 did not record the day, but it wrote the tokenizer then.
            file = self._folder / "tokenizer" / "tokenizer_config.json"
            if file.exists():
                day = datetime.date.fromtimestamp(storage.modified(file))
        return hosts.gather(self._saved.get("date", day.isoformat()))[0]

    def count_examples(self, stream: Stream) -> int:
        """Returns the number of examples in one epoch of a stream. A run counts them only once."""
        key = stream.source.key
        if key not in self._counts:
            self._counts[key] = count_examples(stream)
        return self._counts[key]

    def pin(self, source: DataSource) -> DataSource:
        """Returns the source as the run first saw it. A hub data set stays at the commit that it had then."""
        if self.is_from_version_0_1(source.key):
            # It gets no commit, for which `datasets` might state other sizes, which would change the fingerprint.
            return dataclasses.replace(source, options=dataclasses.replace(source.options, splits=False))
        name = hub_name(source.source) if isinstance(source.source, str) else None
        if not name:
            return source
        key = f"{name.repository}@{name.revision or 'main'}"
        if key not in self._commits and (commit := resolve_commit(name, source.key)):
            self._commits[key] = commit
        return dataclasses.replace(source, commit=self._commits.get(key, ""))
