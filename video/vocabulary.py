"""Lays text and video out as one sequence of tokens, as in Large World Model (arXiv 2402.08268):

    BOS  text  <vision>  a frame's codes  end-of-frame  …  the last frame's codes  end-of-video  </vision>  text  EOS

`<vision>` and `</vision>` are plain text. The ids of codes follow those of text: a code's id is the size of the text
vocabulary plus the code. The two ids after the last code's are end-of-frame and end-of-video.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..inputs.conversations.control_tokens import check_unicode
from ..inputs.tokenizer.tokenizer import Tokenizer
from .files import read_video
from .frame_tokenizer import FrameTokenizer

END_TOKENS = 2  # the vision head has end-of-frame and end-of-video in addition to the codes
Part = str | np.ndarray  # a text, or a clip's codes as [frames, frame_codes]


class VideoVocabulary:
    """The token ids of one video model."""

    def __init__(self, tokenizer: Tokenizer, first_code: int, codes: int, frame_codes: int):
        if tokenizer.vocab_size > first_code:  # its last tokens would be taken for codes
            raise UserError(
                f"The tokenizer has {tokenizer.vocab_size} ids, but the model has only {first_code} for text."
                " Check tokenizer.source."
            )
        self.tokenizer = tokenizer
        self.frame_tokenizer = FrameTokenizer.of(tokenizer)  # None if the codes come from an outside tokenizer
        self.first_code = first_code  # the id of code 0
        self.codes = codes  # how many there are, without the two end tokens
        self.frame_codes = frame_codes  # the codes in one frame
        self.end_of_frame = first_code + codes
        self.end_of_video = first_code + codes + 1

    def encode(self, parts: list[Part]) -> list[int]:
        """Returns the ids of texts and clips as one whole sequence, with any BOS and EOS."""
        ids = self._bos()
        for part in parts:
            if isinstance(part, str):
                ids += self._encode_text(part)
            else:
                ids += [*self._encode_open_clip(part)[:-1], self.end_of_video, *self._encode_text("</vision>")]
        eos = self.tokenizer.eos_id
        return ids if eos is None else [*ids, eos]

    def prompt(self, caption: str, clip: np.ndarray) -> list[int]:
        """Returns the ids that come before a further frame of `clip`, which is [frames, frame_codes] or empty."""
        return self._bos() + self._encode_text(caption) + self._encode_open_clip(clip)

    def read_clip(self, file: Path, max_frames: int | None = None) -> np.ndarray:
        """Returns the codes [frames, frame_codes] of a video file's first frames."""
        frame_tokenizer = self.frame_tokenizer
        if frame_tokenizer is None:
            raise UserError(
                f"{file} needs a frame tokenizer, but this model takes the codes of an outside one. Give those codes in"
                " place of the file."
            )
        frames = read_video(file, size=frame_tokenizer.size, fps=frame_tokenizer.fps, max_frames=max_frames)
        return frame_tokenizer.encode(frames)

    def parse_codes(self, codes: Any) -> np.ndarray:
        """Checks a clip's codes, and returns them as int64 [frames, frame_codes].

        They may be one flat list, a list for each frame or a grid for each frame, or the JSON text of any of these.
        """
        try:
            array = np.asarray(json.loads(codes) if isinstance(codes, str) else codes)
        except ValueError:
            array = np.zeros(0)
        if not array.ndim or not array.size or array.dtype.kind not in "iu":
            raise UserError("codes must be a list of whole numbers, or a list of such lists that are equally long.")
        if array.size % self.frame_codes or (array.ndim > 1 and array[0].size != self.frame_codes):
            found = f"{array[0].size} a frame" if array.ndim > 1 else f"{array.size} in all"
            raise UserError(f"a frame has {self.frame_codes} codes (video.frame_codes), but this clip has {found}.")
        invalid = array[(array < 0) | (array >= self.codes)]
        if invalid.size:
            raise UserError(f"the code {invalid[0]} is not from 0 to {self.codes - 1} (video.codes).")
        return array.reshape(-1, self.frame_codes).astype(np.int64)

    def _bos(self) -> list[int]:
        """Returns BOS in a list if the tokenizer puts it before plain text, and otherwise an empty list."""
        return [first for first in self.tokenizer.encode("")[:1] if first == self.tokenizer.bos_id]

    def _encode_text(self, text: str) -> list[int]:
        check_unicode(text)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _encode_open_clip(self, clip: np.ndarray) -> list[int]:
        """Returns the ids of `<vision>`, and of each frame's codes followed by end-of-frame."""
        frames = np.pad(clip + self.first_code, [(0, 0), (0, 1)], constant_values=self.end_of_frame)
        return self._encode_text("<vision>") + frames.ravel().tolist()
