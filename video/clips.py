"""Reads rows of text and video: it turns them into training examples, and fits a frame tokenizer to their clips."""

import functools
import hashlib
import logging
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..configs.base import DataConfig, VideoConfig
from ..errors import UserError
from ..inputs.examples import Example, TokenSequence
from ..inputs.readers.records import Record, errors_at, is_blank
from ..inputs.sources import Shuffle, find_sources
from .files import read_video
from .frame_tokenizer import FrameTokenizer
from .vocabulary import Part, VideoVocabulary

log = logging.getLogger(__name__)
_FITTED_PATCHES = 2**16  # the frame tokenizer is fitted on at least so many patches, if the data has them
_FITTED_FRAMES = 4  # and on at most so many frames of one clip, whose frames are much alike


def encode_row(
    record: Record,
    vocabulary: VideoVocabulary,
    video: VideoConfig,
    columns: Mapping[str, str],
    seed: int,
    training: bool = True,
) -> Example:
    """Returns a row of texts and clips as an example in which every token but the first is trained.

    In `training`, some rows of a caption and a clip lose the caption, for classifier-free guidance, and some have it
    after the clip, so that the model learns to describe video.
    """
    parts: list[Part] = []
    with errors_at(record.where):
        for kind, value in _read_parts(record, columns):
            if kind == "codes":
                parts.append(vocabulary.parse_codes(value)[: video.frames])
            elif kind == "video":
                parts.append(vocabulary.read_clip(value, max_frames=video.frames))
            else:
                parts.append(value)
        tokens = np.array(vocabulary.encode(parts), np.int32)

    is_caption_and_clip = len(parts) == 2 and is_blank(record.values.get("content"))
    if training and is_caption_and_clip:
        # The row's content decides, so that neither its place in the data nor the machine does.
        digest = hashlib.sha256(f"{seed} ".encode() + tokens.tobytes()).digest()
        chance = int.from_bytes(digest[:4]) / 2**32
        caption, clip = parts
        if chance < video.caption_dropout:
            tokens = np.array(vocabulary.encode([clip]), np.int32)
        elif chance < video.caption_dropout + video.caption_last:
            tokens = np.array(vocabulary.encode([clip, caption]), np.int32)
    return (TokenSequence(tokens, trained=np.arange(len(tokens)) > 0),)


def fit_frame_tokenizer(video: VideoConfig, data: DataConfig, seed: int) -> FrameTokenizer:
    """Fits a frame tokenizer on a sample of the training clips, which the sources share by weight."""
    sources = find_sources(data)
    total_weight = sum(source.weight for source in sources)
    wanted_frames = max(_FITTED_PATCHES, 16 * video.codes) / (video.size // video.patch) ** 2
    clips: list[np.ndarray] = []
    for source in sources:
        remaining = wanted_frames * source.weight / total_weight
        for _, record in source.records(shuffle=Shuffle(seed=(seed,), block_bytes=2**10)):
            for clip in _read_clips(record, video, data.columns):
                clips.append(clip[:: math.ceil(len(clip) / _FITTED_FRAMES)])
                remaining -= len(clips[-1])
            if remaining <= 0:
                break
    if not clips:
        raise UserError("The training data names no video file to fit a frame tokenizer on. Add a video column.")
    frames = np.concatenate(clips)
    fitted = FrameTokenizer.fit(frames, codes=video.codes, patch=video.patch, fps=video.fps, seed=seed)
    log.info(
        "Fitted a frame tokenizer of %d codes, %d a frame, on %d frames of %d clips. Its PSNR on them is %.1f dB.",
        len(fitted.codebook),
        fitted.frame_codes,
        len(frames),
        len(clips),
        fitted.psnr(frames),
    )
    return fitted


def texts_of_video_row(record: Record, columns: Mapping[str, str]) -> list[str] | None:
    """Returns the caption or the other texts of a row of video, or None if the row does not look like one."""
    names = {name.strip().lower() for name, value in record.values.items() if not is_blank(value)}
    if not names & {"video", "codes"} and not isinstance(record.values.get("content"), list):
        return None
    with errors_at(record.where):
        return [value for kind, value in _read_parts(record, columns) if kind == "text"]


def _read_clips(record: Record, video: VideoConfig, columns: Mapping[str, str]) -> Iterator[np.ndarray]:
    """Yields the frames of each video file that a row names, as uint8 [frames, size, size, 3]."""
    with errors_at(record.where):
        for kind, value in _read_parts(record, columns):
            if kind == "codes":
                raise UserError("the row has codes. Set video.codes and video.frame_codes to their tokenizer's sizes.")
            if kind == "video":
                yield read_video(value, size=video.size, fps=video.fps, max_frames=video.frames)


def _read_parts(record: Record, columns: Mapping[str, str]) -> list[tuple[str, Any]]:
    """Returns a row's parts in order. Each is ("text", a string), ("video", a path) or ("codes", any value)."""
    content = record.values.get("content")
    if is_blank(content):
        items = _caption_and_clip(record, columns)
    elif isinstance(content, list) and content:
        items = [{"text": item} if isinstance(item, str) else item for item in content]
    else:
        raise UserError('content must be a list such as [{"text": "A cat."}, {"video": "cat.mp4"}].')
    return [_read_part(item, record.where) for item in items]


def _caption_and_clip(record: Record, columns: Mapping[str, str]) -> list[dict[str, Any]]:
    """Returns a row without `content` as the items that its `content` would have: any caption, and then the clip."""
    row = {name.strip().lower(): value for name, value in record.values.items()}
    caption_columns = ["caption", "text"]
    if "text" in columns and not record.plain:
        caption_columns = [columns["text"].strip().lower()]
        if caption_columns[0] not in row:
            raise UserError(f"data.columns names {columns['text']!r}, but the columns are {', '.join(record.values)}.")
    other_columns = row.keys() - {"video", "codes", "content"}
    if other_columns and not row.keys() & caption_columns:
        _warn_of_no_caption(", ".join(sorted(other_columns)))

    clip = row | {"text": None}
    caption = next((row[name] for name in caption_columns if not is_blank(row.get(name))), None)
    if caption is None:
        return [clip]
    text = {"text": caption.strip() if isinstance(caption, str) else caption}
    # Rows of text alone may be mixed in, so that the model does not forget its language.
    return [text] if set(row) == {"text"} else [text, clip]


@functools.cache
def _warn_of_no_caption(others: str) -> None:
    log.warning(
        "A row has no caption, but has %s. To read a column as the caption, set data.columns=text=NAME.", others
    )


def _read_part(item: Any, where: str) -> tuple[str, Any]:
    """Returns the kind and the value of an item that must have exactly one of text, video and codes."""
    values = item if isinstance(item, Mapping) else {}
    given = [(kind, values[kind]) for kind in ("text", "video", "codes") if not is_blank(values.get(kind))]
    if len(given) != 1:
        found = ", ".join(name for name, value in values.items() if not is_blank(value)) or "none"
        raise UserError(
            "expected either video (a path) or codes, with any caption; or content, a list in which each item has one"
            f" of text, video and codes. Found: {found}."
        )
    kind, value = given[0]
    if kind != "codes" and not isinstance(value, str):
        raise UserError(f"{'a caption or text' if kind == 'text' else kind} must be a string, not {str(value)[:60]}.")
    return kind, _video_path(value.strip(), where) if kind == "video" else value


def _video_path(name: str, where: str) -> Path:
    """Returns the path of a row's video. A relative one starts from the folder of the data file that `where` names."""
    if "://" in name:
        raise UserError(f"video must be a local file, not {name.partition('?')[0]}. Download it first.")
    data_file = Path(re.sub(r"( \(counting from byte \d+\))?, (line|row) \d+$", "", where))
    if not (path := Path(name).expanduser()).is_absolute() and not data_file.exists():
        raise UserError(f"{name} is relative, but the data is not in a local file that it could be relative to.")
    return data_file.parent / path
