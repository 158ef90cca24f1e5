"""Reads and writes video files with PyAV. Frames are uint8 [count, height, width, 3], in RGB."""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import UserError

OUTPUT_FORMATS = (".gif", ".mp4")
_TIME_TOLERANCE = 0.01  # seconds; a GIF rounds its times to this


def import_av() -> Any:
    """Returns the module of PyAV, which is an optional requirement."""
    try:
        import av
    except ImportError as error:
        raise UserError("Video files need PyAV. Install it with: pip install av") from error
    return av


def read_video(file: Path, size: int, fps: float, max_frames: int | None = None) -> np.ndarray:
    """Returns uint8 [frames, size, size, 3]: the first `max_frames` of a file, resampled to `fps`.

    Each frame is turned upright, scaled so that its shorter side is `size`, and cropped to its middle.
    """
    av = import_av()
    if not file.is_file():
        raise UserError(f"there is no file {file}.")
    # Before version 19, PyAV fails on metadata that is not UTF-8, unless it is told otherwise.
    tolerance = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # FFmpeg takes a name with a colon for a URL, and a playlist may hold more of them.
        with av.open(str(file.absolute()), options={"protocol_whitelist": "file"}, **tolerance) as video:
            if not video.streams.video:
                raise UserError(f"{file} has no picture.")
            stream = video.streams.video[0]
            shown = itertools.islice(_at_rate(video.decode(stream), fps, stream.guessed_rate or fps), max_frames)
            frames = [_to_square(frame, size, stream.sample_aspect_ratio or 1) for frame in shown]
    except av.FFmpegError as error:
        raise UserError(f"{file} cannot be read as a video: {error.strerror}.") from error
    if not frames:
        raise UserError(f"{file} has no frames.")
    return np.stack(frames)


def write_video(file: Path, frames: np.ndarray, fps: float) -> None:
    """Writes uint8 [frames, height, width, 3] as a looping GIF or an H.264 MP4, by the file's extension."""
    av = import_av()
    rate = Fraction(fps).limit_denominator(1001)
    is_gif = file.suffix.lower() == ".gif"
    if not is_gif:  # H.264 halves the resolution of colour, so its sides must be even
        frames = np.pad(frames, [(0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)], "edge")
    with file.open("wb") as output, av.open(output, "w", "gif" if is_gif else "mp4") as video:
        stream = video.add_stream("gif", rate) if is_gif else video.add_stream("libx264", rate, {"crf": "12"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "pal8" if is_gif else "yuv420p"
        stream.thread_count = 1  # the pixels would depend on the number of threads
        for number, pixels in enumerate(frames):
            if is_gif:
                frame = av.VideoFrame.from_ndarray(_with_palette(pixels), "pal8")
            else:
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number
            frame.time_base = 1 / rate
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


def _at_rate(frames: Iterator[Any], fps: float, stored_fps: float) -> Iterator[Any]:
    """Yields the frame that is on screen at each multiple of 1 / `fps` seconds."""
    on_screen = None
    start_time = time = 0.0
    yielded = 0
    for number, frame in enumerate(frames):
        time = number / stored_fps if frame.time is None else frame.time  # a raw stream has no times
        if on_screen is None:
            start_time = time
        while yielded / fps + _TIME_TOLERANCE < time - start_time:
            yield on_screen
            yielded += 1
        on_screen = frame
    if on_screen is not None:
        last_duration = on_screen.duration * on_screen.time_base if on_screen.duration else 1 / stored_fps
        while not yielded or yielded / fps + _TIME_TOLERANCE < time - start_time + last_duration:
            yield on_screen
            yielded += 1


def _to_square(frame: Any, size: int, pixel_aspect: float) -> np.ndarray:
    """Returns a PyAV frame as uint8 [size, size, 3]: scaled, cropped to its middle, and upright."""
    aspect = frame.width * pixel_aspect / frame.height
    width, height = round(size * max(aspect, 1)), round(size * max(1 / aspect, 1))
    pixels = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
    top, left = (height - size) // 2, (width - size) // 2
    return np.rot90(pixels[top : top + size, left : left + size], round(frame.rotation / 90))


def _with_palette(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a frame in a GIF's 256 colours: uint8 indices [height, width], and the palette [256, ARGB]."""
    image = Image.fromarray(pixels).quantize(256, Image.Quantize.MAXCOVERAGE)  # which keeps the largest error small
    colours = np.reshape(image.getpalette() or [], (-1, 3))
    palette = np.full((256, 4), 255, np.uint8)
    palette[: len(colours), 1:] = colours
    return np.asarray(image), palette
