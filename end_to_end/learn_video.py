"""Shows that the video objective learns: python -m end_to_end.learn_video [--config.KEY=VALUE ...]

It trains configs/tiny_video.py, compares the held-out vision loss with that of copying the last frame, and measures
whether generated clips follow their captions. The run folder gets `samples.png`: a clip for each caption.
With --footage=A.mp4,B.mp4 it only measures the frame tokenizer on those files.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
from absl import app, flags
from PIL import Image, ImageDraw

from meshlm import cli, runtime
from meshlm.configs.base import Config
from meshlm.configs.data import shapes
from meshlm.configs.loading import load_config
from meshlm.serving.engine.config import EngineConfig
from meshlm.serving.engine.request import Sampling
from meshlm.training.job import prepare
from meshlm.training.run import train
from meshlm.video.files import read_video
from meshlm.video.frame_tokenizer import FrameTokenizer
from meshlm.video.generation import VideoModel

FOOTAGE = flags.DEFINE_list("footage", [], "Video files on which to measure the frame tokenizer.")
KINDS = list(itertools.product(shapes.COLOURS, shapes.SHAPES, shapes.DIRECTIONS))
SEEDS = 3  # clips a caption


def read_clips(data: str) -> np.ndarray:
    """Returns the clips that a data file names, as uint8 [clips, frames, size, size, 3]."""
    rows = map(json.loads, Path(data).read_text().splitlines())
    return np.stack([read_video(Path(data).parent / row["video"], shapes.SIZE, shapes.FPS) for row in rows])


def copy_loss(fitted: np.ndarray, held_out: np.ndarray, codes: int) -> float:
    """Returns the loss, in nats a vision token, of a baseline that copies the last frame.

    The clips are codes of the shape [clips, frames, frame_codes]. A code repeats the one in its place a frame earlier
    with some probability, and otherwise comes from a unigram distribution. Both are fitted on `fitted` by EM. The first
    frame has a unigram of its own. The ends of frames count as tokens, and cost nothing.
    """

    def unigram(seen: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        counts = np.bincount(seen.ravel(), None if weights is None else weights.ravel(), codes) + 0.5
        return counts / counts.sum()

    def likelihood(clips: np.ndarray) -> np.ndarray:
        return copy * (clips[:, 1:] == clips[:, :-1]) + (1 - copy) * other[clips[:, 1:]]

    copy, other = 0.5, unigram(fitted)
    for _ in range(100):
        drawn = (1 - copy) * other[fitted[:, 1:]] / likelihood(fitted)
        copy, other = 1 - drawn.mean(), unigram(fitted[:, 1:], drawn)
    total = np.log(unigram(fitted[:, 0])[held_out[:, 0]]).sum() + np.log(likelihood(held_out)).sum()
    return -total / (held_out.size + held_out[..., 0].size)


def recognise(clip: np.ndarray) -> tuple[str, str, str]:
    """Returns the colour, shape and direction in a clip. A direction counts only if every step goes that way."""
    lit = clip.max(-1) > 100
    if not lit.any((1, 2)).all():
        return "", "", ""
    colour = min(shapes.COLOURS, key=lambda name: np.abs(clip[lit].mean(0) - shapes.COLOURS[name]).sum())
    shape = min(shapes.SHAPES, key=lambda name: abs(lit.sum((1, 2)).mean() - shapes.SHAPES[name].sum()))
    steps = np.diff([np.argwhere(frame).mean(0) for frame in lit], axis=0)
    cosines = {name: steps @ way / (np.hypot(*steps.T) + 1e-9) for name, way in shapes.DIRECTIONS.items()}
    return colour, shape, next((name for name, cosine in cosines.items() if (cosine > 0.8).all()), "")


def contact_sheet(clips: list[np.ndarray], file: Path) -> None:
    """Writes an image with the frames of one clip for each caption."""
    side, across = 2 * shapes.SIZE + 2, 4
    width, height = side * shapes.FRAMES + 12, side + 16
    sheet = Image.new("RGB", (across * width, len(clips) // across * height), "white")
    for number, (kind, clip) in enumerate(zip(KINDS, clips, strict=True)):
        left, top = number % across * width, number // across * height
        ImageDraw.Draw(sheet).text((left, top + 2), shapes.caption(*kind), "black")
        for index, frame in enumerate(clip):
            sheet.paste(Image.fromarray(frame.repeat(2, 0).repeat(2, 1)), (left + index * side, top + 16))
    sheet.save(file)


def learn(config: Config) -> bool:
    """Trains the model, prints the measurements, and returns whether they are good enough."""
    train(prepare(config))
    folder = Path(config.run_dir)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    loss = [line["eval_vision_loss"] for line in lines if "eval_vision_loss" in line][-1]
    model = VideoModel(EngineConfig.of(load_config(overrides={"model.source": config.run_dir})))
    frame_tokenizer = model.vocabulary.frame_tokenizer
    assert frame_tokenizer is not None
    clips = [read_clips(data) for data in (config.data.train, config.data.eval)]
    fitted, held_out = (np.stack([frame_tokenizer.encode(clip) for clip in part]) for part in clips)
    copying = copy_loss(fitted, held_out, len(frame_tokenizer.codebook))
    psnr = frame_tokenizer.psnr(np.concatenate(clips[1]))
    print(f"\nThe frame tokenizer's PSNR on held-out clips: {psnr:.1f} dB")
    print(f"Held-out vision loss: {loss:.3f}; copying the last frame: {copying:.3f}")

    print(f"Of {SEEDS * len(KINDS)} clips, the shares with the caption's colour, shape, direction, and all three:")
    for guidance in (0.0, 1.0, 2.0):  # 0 ignores the caption, and so shows what chance gives
        generated = [
            frame_tokenizer.decode(model.generate(shapes.caption(*kind), shapes.FRAMES, Sampling(seed=seed), guidance))
            for seed, kind in enumerate(SEEDS * KINDS)
        ]
        right = np.array([recognise(clip) for clip in generated]) == np.array(SEEDS * KINDS)
        shares = [*right.mean(0), right.all(1).mean()]
        print(f"  guidance {guidance:g}:", " ".join(f"{share:4.0%}" for share in shares))
    contact_sheet(generated[: len(KINDS)], folder / "samples.png")
    print(f"Look at {folder / 'samples.png'}.")
    return bool(loss < copying and right.mean(0).min() >= 0.8)


def measure_footage(files: list[str]) -> None:
    """Fits frame tokenizers on the first half of every file, and prints their PSNR on the second half."""
    for size, patch, codes in ((64, 8, 512), (64, 4, 512), (64, 4, 4096), (128, 8, 4096)):
        halves = [np.array_split(read_video(Path(file), size=size, fps=8), 2) for file in files]
        frame_tokenizer = FrameTokenizer.fit(
            np.concatenate([first for first, _ in halves]), codes=codes, patch=patch, fps=8, seed=0
        )
        figures = (
            f"{Path(file).stem} {frame_tokenizer.psnr(half):.1f}" for file, (_, half) in zip(files, halves, strict=True)
        )
        print(f"size {size}, patch {patch}, {codes} codes: PSNR in dB:", ", ".join(figures))


def main(overrides: dict[str, str]) -> None:
    if FOOTAGE.value:
        return measure_footage(FOOTAGE.value)
    runtime.cache_compilations()
    if not learn(load_config("tiny_video", {"run_dir": "runs/learn_video"} | overrides)):
        sys.exit("Failed: the loss must be below copying's, and each share at guidance 2 at least 80%.")


if __name__ == "__main__":
    runtime.skip_absent_tpus()
    arguments, given = cli.split_overrides(sys.argv)
    app.run(lambda _: main(given), arguments)
