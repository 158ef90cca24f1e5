"""Reads and writes video files with PyAV. Frames are uint8 [count, height, width, 3], in RGB."""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import UserError

WRITTEN = (".gif", ".mp4")
_SLACK = 0.01  # seconds; a GIF rounds its times to this


def need_av() -> Any:
    try:
        import av
    except ImportError as error:
        raise UserError("Video files need PyAV. Install it with: pip install av") from error
    return av


def read_video(file: Path, size: int, fps: float, most: int | None = None) -> np.ndarray:
    """The first `most` frames at `fps`, upright, scaled so that the shorter side is `size` and cut to the middle."""
    av = need_av()
    if not file.is_file():
        raise UserError(f"there is no file {file}.")
    lenient = (
        {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    )  # later, it has no choice
    try:
        # FFmpeg takes a name with a colon for a URL, and a playlist may hold more of them.
        with av.open(str(file.absolute()), options={"protocol_whitelist": "file"}, **lenient) as video:
            if not video.streams.video:
                raise UserError(f"{file} has no picture.")
            stream = video.streams.video[0]
            shown = itertools.islice(_at_rate(video.decode(stream), fps, stream.guessed_rate or fps), most)
            frames = [_square(frame, size, stream.sample_aspect_ratio or 1) for frame in shown]
    except av.FFmpegError as error:
        raise UserError(f"{file} cannot be read as a video: {error.strerror}.") from error
    if not frames:
        raise UserError(f"{file} has no frames.")
    return np.stack(frames)


def write_video(file: Path, frames: np.ndarray, fps: float) -> None:
    """A looping GIF or an H.264 MP4, by the file's extension."""
    av, rate, is_gif = need_av(), Fraction(fps).limit_denominator(1001), file.suffix.lower() == ".gif"
    if not is_gif:  # H.264 halves the resolution of colour, so its sides are even
        frames = np.pad(frames, [(0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)], "edge")
    with file.open("wb") as output, av.open(output, "w", "gif" if is_gif else "mp4") as video:
        stream = video.add_stream("gif" if is_gif else "libx264", rate, {} if is_gif else {"crf": "12"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt, stream.thread_count = "pal8" if is_gif else "yuv420p", 1  # threads would change the pixels
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(*((_with_palette(pixels), "pal8") if is_gif else (pixels, "rgb24")))
            frame.pts, frame.time_base = number, 1 / rate
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


def _at_rate(frames: Iterator[Any], fps: float, own_rate: float) -> Iterator[Any]:
    """The frame that shows at each multiple of 1 / fps."""
    shown, first, time, taken = None, 0.0, 0.0, 0
    for number, frame in enumerate(frames):
        time = number / own_rate if frame.time is None else frame.time  # a raw stream has no times
        first = time if shown is None else first
        while taken / fps + _SLACK < time - first:
            yield shown
            taken += 1
        shown = frame
    if shown is not None:
        end = time - first + (shown.duration * shown.time_base if shown.duration else 1 / own_rate)
        while not taken or taken / fps + _SLACK < end:
            yield shown
            taken += 1


def _square(frame: Any, size: int, pixel_aspect: float) -> np.ndarray:
    aspect = frame.width * pixel_aspect / frame.height
    width, height = round(size * max(aspect, 1)), round(size * max(1 / aspect, 1))
    pixels = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
    top, left = (height - size) // 2, (width - size) // 2
    return np.rot90(pixels[top : top + size, left : left + size], round(frame.rotation / 90))


def _with_palette(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a frame in a GIF's 256 colours: uint8 indices [height, width], and the palette [256, ARGB]."""
    image = Image.fromarray(pixels).quantize(256, Image.Quantize.MEDIANCUT)
    colours = np.reshape(image.getpalette() or [], (-1, 3))
    palette = np.full((256, 4), 255, np.uint8)
    palette[: len(colours), 1:] = colours
    return np.asarray(image), palette
