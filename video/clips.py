"""Rows of text and video as token sequences, laid out as in Large World Model (arXiv 2402.08268):

    BOS  text  <vision>  a frame's codes  end-of-frame  …  the last frame's codes  end-of-video  </vision>  text  EOS

`<vision>` and `</vision>` are plain text. A code's id follows the text's: it is the vocabulary's size plus the code.
"""

import dataclasses
import functools
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..configs.base import DataConfig, VideoConfig
from ..errors import UserError
from ..inputs.conversations.control_tokens import check_unicode
from ..inputs.examples import Example, TokenSequence
from ..inputs.readers.records import Record, errors_at, is_blank
from ..inputs.sources import Shuffle, find_sources
from ..inputs.tokenizer.tokenizer import Tokenizer
from .files import read_video
from .frame_tokenizer import FrameTokenizer

Part = str | np.ndarray  # a text, or a clip's codes as [frames, codes of a frame]
_FITTED_PATCHES = 2**16  # that the frame tokenizer is fitted on
_FITTED_FRAMES = 4  # of one clip, whose frames are much alike


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The ids of one model."""

    tokenizer: Tokenizer
    first_code: int  # the id of code 0
    codes: int  # without the two ends
    frame_codes: int

    def __post_init__(self) -> None:
        if self.tokenizer.vocab_size > self.first_code:  # its last tokens would be taken for codes
            raise UserError(
                f"The tokenizer has {self.tokenizer.vocab_size} ids, but the model has only {self.first_code} for text."
                " Check tokenizer.source."
            )

    @property
    def end_of_frame(self) -> int:
        return self.first_code + self.codes

    def sequence(self, parts: list[Part]) -> list[int]:
        ids, eos = self._start(), self.tokenizer.eos_id
        for part in parts:
            if isinstance(part, str):
                ids += self._text(part)
            else:
                ids += [*self._open_clip(part)[:-1], self.end_of_frame + 1, *self._text("</vision>")]
        return ids if eos is None else [*ids, eos]

    def prompt(self, caption: str, clip: np.ndarray) -> list[int]:
        """What comes before a further frame of `clip`, which may have none yet."""
        return self._start() + self._text(caption) + self._open_clip(clip)

    def read(self, file: Path, most: int | None = None) -> np.ndarray:
        if (frames := self.tokenizer.frames) is None:
            raise UserError(f"{file} needs a frame tokenizer, but this model takes the codes of an outside one.")
        return frames.encode(read_video(file, frames.size, frames.fps, most))

    def check(self, codes: Any) -> np.ndarray:
        """Takes one flat list, a list a frame, or a grid a frame; or its JSON, as a table's cell holds it."""
        try:
            array = np.asarray(json.loads(codes) if isinstance(codes, str) else codes)
        except ValueError:
            array = np.zeros(0)
        if not array.ndim or not array.size or array.dtype.kind not in "iu":
            raise UserError("codes must be a list of whole numbers, or a list of such lists that are equally long.")
        if array.size % self.frame_codes or (array.ndim > 1 and array[0].size != self.frame_codes):
            found = f"{array[0].size} a frame" if array.ndim > 1 else f"{array.size} in all"
            raise UserError(f"a frame has {self.frame_codes} codes (video.frame_codes), but this clip has {found}.")
        if (outside := array[(array < 0) | (array >= self.codes)]).size:
            raise UserError(f"the code {outside[0]} is not from 0 to {self.codes - 1} (video.codes).")
        return array.reshape(-1, self.frame_codes).astype(np.int64)

    def _start(self) -> list[int]:
        return [first for first in self.tokenizer.encode("")[:1] if first == self.tokenizer.bos_id]

    def _text(self, text: str) -> list[int]:
        check_unicode(text)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _open_clip(self, clip: np.ndarray) -> list[int]:
        ended = np.pad(clip + self.first_code, [(0, 0), (0, 1)], constant_values=self.end_of_frame)
        return self._text("<vision>") + ended.ravel().tolist()


def encode_row(
    record: Record,
    vocabulary: Vocabulary,
    video: VideoConfig,
    columns: Mapping[str, str],
    seed: int,
    trains: bool = True,
) -> Example:
    most, parts = video.frames, list[Part]()
    with errors_at(record.where):
        for kind, value in _parts(record, columns):
            if kind == "codes":
                value = vocabulary.check(value)[:most]
            parts.append(vocabulary.read(value, most) if kind == "video" else value)
        tokens = np.array(vocabulary.sequence(parts), np.int32)
    if trains and len(parts) == 2 and is_blank(record.values.get("content")):
        # By the content, so that neither the row's place nor the machine decides.
        digest = hashlib.sha256(f"{seed} ".encode() + tokens.tobytes()).digest()
        chance = int.from_bytes(digest[:4]) / 2**32
        if chance < video.caption_dropout:
            tokens = np.array(vocabulary.sequence(parts[1:]), np.int32)
        elif chance < video.caption_dropout + video.caption_last:
            tokens = np.array(vocabulary.sequence(parts[::-1]), np.int32)
    return (TokenSequence(tokens, np.arange(len(tokens)) > 0),)


def fit_frames(video: VideoConfig, data: DataConfig, seed: int) -> FrameTokenizer:
    """On a sample of the training clips, which the sources share by weight."""
    sources, sample = find_sources(data), list[np.ndarray]()
    wanted = max(_FITTED_PATCHES, 16 * video.codes) / (video.size // video.patch) ** 2
    for source in sources:
        room = wanted * source.weight / sum(each.weight for each in sources)
        for _, record in source.records(shuffle=Shuffle((seed,), 2**10)):
            for frames in _clips(record, video, data.columns):
                sample.append(frames[:: -(-len(frames) // _FITTED_FRAMES)])
                room -= len(sample[-1])
            if room <= 0:
                break
    if not sample:
        raise UserError("The training data names no video file to fit a frame tokenizer on.")
    frames = np.concatenate(sample)
    fitted = FrameTokenizer.fit(frames, video.codes, video.patch, video.fps, seed)
    logging.getLogger(__name__).info(
        "Fitted a frame tokenizer of %d codes, %d a frame, on %d frames of %d clips. Its PSNR on them is %.1f dB.",
        *(len(fitted.codebook), fitted.frame_codes, len(frames), len(sample), fitted.psnr(frames)),
    )
    return fitted


def texts_beside_clips(record: Record, columns: Mapping[str, str]) -> list[str] | None:
    """None for a row that does not look like one of video."""
    names = {name.strip().lower() for name, value in record.values.items() if not is_blank(value)}
    if not names & {"video", "codes"} and not isinstance(record.values.get("content"), list):
        return None
    with errors_at(record.where):
        return [value for kind, value in _parts(record, columns) if kind == "text"]


def _clips(record: Record, video: VideoConfig, columns: Mapping[str, str]) -> Iterator[np.ndarray]:
    with errors_at(record.where):
        for kind, value in _parts(record, columns):
            if kind == "codes":
                raise UserError("the row has codes. Set video.codes and video.frame_codes to their tokenizer's sizes.")
            if kind == "video":
                yield read_video(value, video.size, video.fps, video.frames)


def _parts(record: Record, columns: Mapping[str, str]) -> list[tuple[str, Any]]:
    """Each is ("text", a string), ("video", a path) or ("codes", not yet checked)."""
    row = {name.strip().lower(): value for name, value in record.values.items()}
    if not is_blank(content := record.values.get("content")):
        if not isinstance(content, list) or not content:
            raise UserError('content must be a list such as [{"text": "A cat."}, {"video": "cat.mp4"}].')
        groups = [{"text": item} if isinstance(item, str) else item for item in content]
    else:
        names = [columns["text"].strip().lower()] if "text" in columns and not record.plain else ["caption", "text"]
        if "text" in columns and names[0] not in row:
            raise UserError(f"data.columns names {columns['text']!r}, but the columns are {', '.join(record.values)}.")
        if not row.keys() & names and (others := row.keys() - {"video", "codes", "content"}):
            _warn_of_no_caption(", ".join(sorted(others)))
        caption = next((row[name] for name in names if not is_blank(row.get(name))), None)
        groups = [] if caption is None else [{"text": caption.strip() if isinstance(caption, str) else caption}]
        if set(row) != {"text"} or caption is None:  # a row of text alone keeps a model's language up
            groups.append(row | {"text": None})
    return [_part(group, record.where) for group in groups]


@functools.cache
def _warn_of_no_caption(others: str) -> None:
    logging.getLogger(__name__).warning(
        "A row has no caption, but has %s. To read a column as the caption, set data.columns=text=NAME.", others
    )


def _part(group: Any, where: str) -> tuple[str, Any]:
    values = group if isinstance(group, Mapping) else {}
    given = [(kind, values[kind]) for kind in ("text", "video", "codes") if not is_blank(values.get(kind))]
    if len(given) != 1:
        found = ", ".join(name for name, value in values.items() if not is_blank(value)) or "none"
        raise UserError(
            "expected either video (a path) or codes, beside any caption; or content, a list in which each item has one"
            f" of text, video and codes. Found: {found}."
        )
    kind, value = given[0]
    if kind != "codes" and not isinstance(value, str):
        raise UserError(f"{'a caption or text' if kind == 'text' else kind} must be a string, not {str(value)[:60]}.")
    return kind, _path(value.strip(), where) if kind == "video" else value


def _path(name: str, where: str) -> Path:
    if "://" in name:
        raise UserError(f"video must be a local file, not {name.partition('?')[0]}. Download it first.")
    data_file = Path(re.sub(r"( \(counting from byte \d+\))?, (line|row) \d+$", "", where))
    if not (path := Path(name).expanduser()).is_absolute() and not data_file.exists():
        raise UserError(f"{name} is relative, but the data is not in a local file that it could be relative to.")
    return data_file.parent / path
