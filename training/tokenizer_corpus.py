"""Texts of the training data, to train a tokenizer on."""

from collections.abc import Iterator

from ..configs.base import DataConfig
from ..errors import UserError
from ..inputs.columns import Columns
from ..inputs.readers.records import Record
from ..inputs.rows import read_row
from ..inputs.sources import DataSource, Shuffle, find_sources
from ..video.clips import texts_beside_clips


def sample_texts(data: DataConfig, most_bytes: int) -> Iterator[str]:
    """About `most_bytes` of text, which the sources share by weight. A larger source is sampled from all over."""
    sources = find_sources(data)
    for source in sources:
        room = most_bytes * source.weight / sum(each.weight for each in sources)
        is_large = sum(shard.size() for shard in source.shards) > room
        for _, record in source.records(shuffle=Shuffle((0,), 2**18) if is_large else None):
            for text in _texts(record, source):
                yield text
                room -= len(text.encode(errors="replace"))
            if room <= 0:
                break


def _texts(record: Record, source: DataSource) -> Iterator[str]:
    try:
        row = read_row(Columns(record.values, {} if record.plain else source.columns), paired=False, templated=False)
    except UserError as error:
        if (texts := texts_beside_clips(record, source.columns)) is None:
            raise UserError(f"{record.where}: {error}") from error
        yield from texts
        return
    for turns in (row.prompt, *row.answers):
        yield from [turns] if isinstance(turns, str) else (message["content"] for message in turns)
