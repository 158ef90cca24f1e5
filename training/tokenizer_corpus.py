"""Samples the texts of the training data, to train a tokenizer on."""

from collections.abc import Iterator

from ..configs.base import DataConfig
from ..errors import UserError
from ..inputs.columns import RowColumns
from ..inputs.readers.records import Record
from ..inputs.rows import read_row
from ..inputs.sources import DataSource, Shuffle, find_sources
from ..video.clips import texts_of_video_row


def sample_texts(data: DataConfig, max_bytes: int) -> Iterator[str]:
    """Yields about `max_bytes` of text, which the sources share by weight. A larger source is sampled from all over."""
    sources = find_sources(data)
    total_weight = sum(source.weight for source in sources)
    for source in sources:
        remaining_bytes = max_bytes * source.weight / total_weight
        is_large = sum(shard.size() for shard in source.shards) > remaining_bytes
        for _, record in source.records(shuffle=Shuffle(seed=(0,), block_bytes=2**18) if is_large else None):
            for text in _texts(record, source):
                yield text
                remaining_bytes -= len(text.encode(errors="replace"))
            if remaining_bytes <= 0:
                break


def _texts(record: Record, source: DataSource) -> Iterator[str]:
    """Yields the texts of a row in any form, without a chat template."""
    try:
        columns = RowColumns(record.values, {} if record.plain else source.columns)
        row = read_row(columns, paired=False, templated=False)
    except UserError as error:
        texts = texts_of_video_row(record, source.columns)
        if texts is None:
            raise UserError(f"{record.where}: {error}") from error
        yield from texts
        return
    for part in (row.prompt, *row.answers):
        if isinstance(part, str):
            yield part
        else:
            yield from (message["content"] for message in part)
