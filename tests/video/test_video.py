"""Video: files, the frame tokenizer and rows; the loss and generation against PyTorch; whole runs."""

import json
import shutil
import sys

import av
import jax
import numpy as np
import pytest
import torch
import transformers
from family_cases import write_case
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny import column, flags, run, script
from tiny_tokenizer import VOCAB_SIZE, write_tokenizer

from meshlm.configs.loading import load_config
from meshlm.end_to_end.learn_video import copy_loss
from meshlm.errors import UserError
from meshlm.inputs.readers.records import Record
from meshlm.inputs.sources import DataSource
from meshlm.inputs.tokenizer.tokenizer import Tokenizer
from meshlm.serving.engine.request import Sampling
from meshlm.training.job import prepare
from meshlm.training.tokenizer_corpus import sample_texts
from meshlm.video.clips import encode_row, fit_frame_tokenizer
from meshlm.video.files import read_video, write_video
from meshlm.video.frame_tokenizer import FrameTokenizer
from meshlm.video.generation import VideoModel
from meshlm.video.vocabulary import VideoVocabulary
from meshlm.weights.export import export_hf
from meshlm.weights.sources import open_source
from meshlm.weights.tokenizer_files import find_tokenizer, open_tokenizer

CODES, FRAME = 10, 4
END_OF_FRAME, END_OF_VIDEO = VOCAB_SIZE + CODES, VOCAB_SIZE + CODES + 1
VISION = ("vision.embed.weight", "vision.head.weight")
OUTSIDE = {"objective.name": "video", "video.codes": CODES, "video.frame_codes": FRAME, "video.caption_dropout": 0.0}
FITTED = {"objective.name": "video", "video.codes": CODES, "video.size": 16, "video.patch": 8, "video.frames": 3}
JOB = {"data.max_length": 96, "data.shuffle": False, "train.batch_size": 6, "train.shapes": 1, "train.steps": 2}
RNG = np.random.default_rng(0)
ROWS = [
    {"caption": "the sky is blue"[: 3 * number], "codes": RNG.integers(CODES, size=(1 + number % 4, FRAME)).tolist()}
    for number in range(5)
] + [{"content": [{"codes": [1, 2, 3, 4]}, {"text": "and"}, {"codes": [[5, 6, 7, 8], [9, 0, 1, 2]]}, "green"]}]


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def greys(levels, height=16, width=16):
    return np.array(levels, np.uint8)[:, None, None, None] * np.ones((height, width, 3), np.uint8)


def fit_frames_for(settings):
    config = load_config(overrides=settings)
    return fit_frame_tokenizer(config.video, config.data, config.seed)


def encoded(row, tokenizer, **overrides):
    vocabulary, config = (
        VideoVocabulary(tokenizer, VOCAB_SIZE, CODES, FRAME),
        load_config(overrides=OUTSIDE | overrides),
    )
    record = row if isinstance(row, Record) else Record("rows.jsonl, line 3", row)
    return encode_row(record, vocabulary, config.video, config.data.columns, config.seed)[0].tokens.tolist()


@pytest.fixture(scope="module")
def tokenizer(llama):
    return Tokenizer.load(llama)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("codes") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for number in range(6):
        write_video(folder / f"{number}.mp4", greys(range(10 * number, 200, 40)), 4)
    return write_lines(folder / "rows.jsonl", [{"video": f"{n}.mp4", "caption": "sky " * n} for n in range(6)])


@pytest.fixture(scope="module")
def trained(llama, rows, tmp_path_factory):
    """The settings of a run of two steps, and its metrics."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    settings = OUTSIDE | JOB | {"run_dir": str(folder), "model.source": str(llama), "data.train": rows}
    settings |= {"optimizer.learning_rate": 0.05, "train.batch_size": 4, "video.caption_dropout": 0.5}
    jax.config.update("jax_disable_most_optimizations", True)
    return settings, run(settings)


class Peer(torch.nn.Module):
    """transformers' model of a source's text weights, with the vision embedding and head beside it."""

    def __init__(self, source, folder):
        super().__init__()
        source = open_source(str(source))
        export_hf(source, None, folder, "auto", 10**9)
        self.text = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
        self.embed, self.head = (
            torch.nn.Parameter(torch.tensor(source.weights.read(name, (), np.float32))) for name in VISION
        )

    def forward(self, tokens):
        """The logits of text and of codes."""
        table, config = self.text.get_input_embeddings(), self.text.config
        tables = torch.cat([table.weight, self.embed]) * getattr(table, "embed_scale", 1)
        output = self.text(inputs_embeds=tables[torch.tensor([tokens])], output_hidden_states=True, use_cache=False)
        vision, cap = output.hidden_states[-1][0] @ self.head.T, getattr(config, "final_logit_softcapping", None)
        return output.logits[0], cap * torch.tanh(vision / cap) if cap else vision


@pytest.mark.parametrize("family", ["llama3", "gemma2"])
@pytest.mark.quick_cases(1)
def test_losses_accuracies_and_gradients_equal_pytorchs(rows, tokenizer, tmp_path, family):
    start = write_case(tmp_path / "start", family)
    heads = {f"vision_{name}.weight": 0.2 * torch.randn(CODES + 2, 32) for name in ("embed", "head")}
    save_file(load_file(start / "model.safetensors") | heads, start / "model.safetensors")
    fields = {"vision_vocab_size": CODES + 2, "vision_frame_codes": FRAME}
    (start / "config.json").write_text(json.dumps(json.loads((start / "config.json").read_text()) | fields))
    settings = OUTSIDE | JOB | {"run_dir": str(tmp_path / "run"), "model.source": str(start)}
    settings |= {"optimizer.name": "sgd", "optimizer.learning_rate": 1.0, "optimizer.clip_norm": 0.0, "train.steps": 1}
    settings |= {"video.text_weight": 0.3, "video.vision_weight": 1.1, "train.microbatch_tokens": 16}
    (line,) = run(settings | {"data.train": rows})

    before, after = Peer(start, tmp_path / "before"), Peer(tmp_path / "run", tmp_path / "after")
    sequences = [encoded(row, tokenizer) for row in ROWS]
    targets = torch.tensor([token for tokens in sequences for token in tokens[1:]])
    text, vision = (torch.cat([each[:-1] for each in part]) for part in zip(*map(before, sequences), strict=True))
    is_code, loss = targets >= VOCAB_SIZE, 0
    for name, weight, logits, wanted in (
        ("text", 0.3, text[~is_code], targets[~is_code]),
        ("vision", 1.1, vision[is_code], targets[is_code] - VOCAB_SIZE),
    ):
        own = torch.nn.functional.cross_entropy(logits, wanted)
        assert line[f"{name}_loss"] == pytest.approx(own.item(), abs=1e-4)
        assert line[f"{name}_accuracy"] == pytest.approx((logits.argmax(-1) == wanted).float().mean().item(), abs=1e-4)
        loss += weight * own
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
    loss.backward()
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        np.testing.assert_allclose((old - new).detach(), old.grad, atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_a_run_resumed_on_a_mesh_with_other_microbatches_is_the_same_run(trained, rows, tmp_path):
    settings, lines = trained
    settings = settings | {"run_dir": str(tmp_path / "run")}
    run(settings | {"train.steps": 1})
    resumed = run(settings | {"mesh.tensor": 2, "train.microbatch_tokens": 16}, devices=4)
    for name in ("loss", "text_loss", "vision_loss", "gradient_norm"):
        np.testing.assert_allclose(column(resumed, name)[-1], column(lines, name)[-1], rtol=1e-5)
    with pytest.raises(UserError, match=r"video\.text_weight was"):
        run(settings | {"video.text_weight": 0.1})


@pytest.mark.slow
def test_lora_on_files_keeps_its_frame_tokenizer_through_resume_and_export(llama, clips, tmp_path):
    settings = FITTED | JOB | {"model.source": str(llama), "data.train": clips, "data.eval": clips, "lora.rank": 2}
    settings |= {"run_dir": str(tmp_path / "run"), "optimizer.learning_rate": 0.02, "video.caption_dropout": 0.0}
    run(settings | {"train.steps": 1})
    early = [open_source(settings["run_dir"]).weights.read(name, (), np.float32) for name in VISION]
    run(settings)
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert column(lines, "eval_vision_loss")[-1] < column(lines, "eval_vision_loss")[0] - 0.1
    np.testing.assert_allclose(column(lines, "eval_loss")[0], column(lines)[0], rtol=1e-5)

    source = open_source(settings["run_dir"])
    export_hf(source, find_tokenizer(source.repository), tmp_path / "export", "auto", 10**9)
    for name, old in zip(VISION, early, strict=True):
        assert np.abs(open_source(str(tmp_path / "export")).weights.read(name, (), np.float32) - old).max() > 1e-3
    model = VideoModel(load_config(overrides={"model.source": str(tmp_path / "export")}))
    fitted = fit_frames_for(settings)
    np.testing.assert_array_equal(model.vocabulary.frame_tokenizer.codebook, fitted.codebook)
    replaced = open_tokenizer(load_config(overrides={"tokenizer.source": str(llama)}).tokenizer, source)
    np.testing.assert_array_equal(FrameTokenizer.of(replaced).codebook, fitted.codebook)
    clip = model.read(tmp_path / clips.replace("rows.jsonl", "0.mp4"))
    model.write(tmp_path / "out.gif", clip, "")
    np.testing.assert_array_equal(read_video(tmp_path / "out.gif", 16, 4), fitted.decode(clip))
    with pytest.raises(UserError, match=r"video\.patch"):
        run(settings | {"model.source": str(tmp_path / "export"), "run_dir": str(tmp_path / "b"), "video.patch": 4})


def test_guided_generation_equals_passes_without_a_cache(trained, tokenizer, tmp_path):
    source = trained[0]["run_dir"]
    serve = {"serve.step_tokens": 16, "serve.max_sequences": 2, "serve.page_size": 4}  # a prompt takes several steps
    model = VideoModel(load_config(overrides={"model.source": source} | serve), jax.devices()[:2])
    peer, start, caption = Peer(source, tmp_path / "peer"), np.array([[1, 2, 3, 4]]), "the sky is green and blue"
    results = {}
    for guidance in (1.0, 30.0):
        results[guidance] = model.generate(caption, 3, Sampling(temperature=0), guidance, start)
        assert results[guidance].shape == (4, FRAME) and results[guidance][0].tolist() == start[0].tolist()
        # If each code is the likeliest after those before it, the clip is the one that greedy decoding gives.
        ids = np.pad(results[guidance] + VOCAB_SIZE, [(0, 0), (0, 1)], constant_values=END_OF_FRAME).ravel().tolist()
        prompts = [tokenizer.encode(text) + tokenizer.encode("<vision>") for text in (caption, "")]
        captioned, bare = (peer(prompt + ids)[1][len(prompt) - 1 : -1, :CODES] for prompt in prompts)
        likeliest = (bare + guidance * (captioned - bare)).argmax(-1).reshape(4, FRAME + 1)
        assert results[guidance][1:].tolist() == likeliest[1:, :FRAME].tolist()
    assert not np.array_equal(*results.values())

    drawn = [model.generate(caption, 3, Sampling(temperature=9, seed=seed), 1.0, start) for seed in (0, 0, 1)]
    assert np.array_equal(drawn[0], drawn[1]) and not np.array_equal(drawn[0], drawn[2])
    np.testing.assert_array_equal(model.generate(caption, 3, Sampling(temperature=9, top_k=1), 1, start), results[1.0])
    model.write(tmp_path / "clip.json", drawn[0], caption)
    np.testing.assert_array_equal(model.read(tmp_path / "clip.json", 2), drawn[0][:2])
    with pytest.raises(UserError, match="fewer frames"):
        model.generate(caption, 60, Sampling())
    with pytest.raises(UserError, match="outside tokenizer"):
        model.check_output(tmp_path / "clip.gif")
    with pytest.raises(UserError, match="no vision head"):
        VideoModel(load_config(overrides={"model.source": trained[0]["model.source"]}))


def test_a_row_is_laid_out_as_in_large_world_model(tmp_path, caplog):
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, add_bos=True))
    opening, closing, sky = (tokenizer.encode(text, False) for text in ("<vision>", "</vision>", "the sky"))
    first, second = [384, 385, 386, 387], [388, 389, 390, 393]
    clip = [*opening, *first, END_OF_FRAME, *second, END_OF_VIDEO, *closing]
    flat = [0, 1, 2, 3, 4, 5, 6, 9]
    for codes in (flat, np.reshape(flat, (2, 4)).tolist(), np.reshape(flat, (2, 2, 2)).tolist(), json.dumps(flat)):
        assert encoded({"caption": "the sky", "codes": codes}, tokenizer) == [0, *sky, *clip, 2]
    row = {"caption": "the sky", "codes": flat}
    assert encoded(row, tokenizer, **{"video.caption_dropout": 1.0}) == [0, *clip, 2]
    assert encoded(row, tokenizer, **{"video.caption_last": 1.0}) == [0, *clip, *sky, 2]
    assert encoded(row, tokenizer, **{"video.frames": 1}) == [0, *sky, *opening, *first, END_OF_VIDEO, *closing, 2]
    renamed = {"about": "the sky", "codes": flat}
    assert encoded(renamed, tokenizer, **{"data.columns": {"text": "about"}}) == [0, *sky, *clip, 2]
    assert encoded(renamed, tokenizer) == [0, *clip, 2] and "no caption, but has about" in caplog.text
    content = [{"codes": flat}, {"text": "the sky", "codes": None}, {"codes": flat}]
    assert encoded({"content": content}, tokenizer) == [0, *clip, *sky, *clip, 2]
    assert encoded({"text": "the sky"}, tokenizer) == [0, *sky, 2]


def test_a_text_file_is_read_whichever_column_holds_the_captions_of_other_sources(tokenizer):
    record = Record("prose.txt", {"text": "the sky"}, plain=True)
    assert encoded(record, tokenizer, **{"data.columns": {"text": "about"}}) == encoded({"text": "the sky"}, tokenizer)


def test_a_text_tokenizer_is_trained_on_the_captions_and_texts(tmp_path):
    rows = [{"caption": "sky", "video": "a.mp4"}, {"codes": [1, 2, 3, 4]}, {"text": "blue"}, ROWS[-1]]
    data = load_config(overrides={"data.train": write_lines(tmp_path / "rows.jsonl", rows)}).data
    assert list(sample_texts(data, 10**6)) == ["sky", "blue", "and", "green"]


def test_evaluation_keeps_every_caption(llama, rows, tokenizer, tmp_path):
    settings = OUTSIDE | JOB | {"run_dir": str(tmp_path), "model.source": str(llama), "video.caption_dropout": 1.0}
    job = prepare(load_config(overrides=settings | {"data.train": rows, "data.eval": rows}), jax.devices()[:1])
    train, held_out = ([each.tokens.tolist() for (each,) in loader.sampler.examples] for loader in job.loaders.values())
    assert held_out == [encoded(row, tokenizer) for row in ROWS] != train


def test_captions_are_dropped_by_content_and_seed(tokenizer):
    vocabulary = VideoVocabulary(tokenizer, VOCAB_SIZE, CODES, FRAME)

    def dropped(seed, where):
        config = load_config(overrides=OUTSIDE | {"video.caption_dropout": 0.25, "seed": seed})
        records = [Record(where, {"caption": "the", "codes": [int(digit) for digit in f"{n:04}"]}) for n in range(400)]
        return [
            encode_row(each, vocabulary, config.video, config.data.columns, config.seed)[0].tokens[0]
            == tokenizer.encode("<")[0]
            for each in records
        ]

    assert dropped(0, "a.jsonl, line 1") == dropped(0, "b.csv, line 9") != dropped(1, "a.jsonl, line 1")
    assert np.mean(dropped(0, "")) == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"codes": [1, 2, 3]}, "a frame has 4 codes"),
        ({"codes": [[1, 2], [3, 4]]}, "2 a frame"),
        ({"codes": [[1, 2, 3, 4], [1]]}, "equally long"),
        ({"codes": [1, 2, 3, 0.5]}, "whole numbers"),
        ({"codes": []}, "whole numbers"),
        ({"codes": [1, 2, 3, CODES]}, "code 10 is not from 0 to 9"),
        ({"codes": [1, 2, 3, -1]}, "code -1"),
        ({"caption": "the sky", "clip": "a.mp4"}, "Found: caption, clip"),
        ({"text": "the sky", "video": None}, "expected either video"),
        ({"video": "/a.mp4", "codes": [1, 2, 3, 4]}, "expected either video"),
        ({"caption": 3, "codes": [1, 2, 3, 4]}, "must be a string"),
        ({"caption": "\ud83d", "codes": [1, 2, 3, 4]}, "half of a character"),
        ({"content": "the sky"}, "content must be a list"),
        ({"video": "https://example.invalid/a.mp4"}, "local file"),
        ({"video": "a.mp4"}, "is relative"),
        ({"video": "/a.mp4"}, "outside one"),
    ],
)
def test_a_bad_row_is_named(tokenizer, row, message):
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 3: .*{message}"):
        encoded(row, tokenizer)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"video.frame_codes": 0}, r"line 1: the row has codes\. Set video\.codes"),
        ({"video.frame_codes": 0, "video.patch": 7}, "multiple of video.patch"),
        ({"video.caption_dropout": 0.6, "video.caption_last": 0.6}, "at most 1"),
        ({"video.text_weight": 0.0, "video.vision_weight": 0.0}, "both 0"),
        ({"video.codes": 12}, r"has 10 codes, 4 a frame"),
    ],
)
def test_bad_settings_are_refused(trained, tmp_path, changes, message):
    source = trained[0]["run_dir" if "video.codes" in changes else "model.source"]
    with pytest.raises(UserError, match=message):
        prepare(load_config(overrides=trained[0] | {"model.source": source, "run_dir": str(tmp_path)} | changes))


def test_paths_are_relative_to_the_data_file_and_the_keys_shape_the_frames(clips, tokenizer, tmp_path):
    settings = FITTED | {"data.train": clips, "video.size": 8, "video.patch": 4, "video.fps": 2.0, "video.codes": 6}
    frames = fit_frames_for(settings)
    assert (frames.codebook.shape, frames.frame_codes, frames.fps) == ((6, 4, 4, 3), FRAME, 2)
    record = next(DataSource(clips).records())[1]
    codes = [
        each - VOCAB_SIZE
        for each in encoded(record, tokenizer.with_frame_tokenizer(frames.to_json()))
        if 384 <= each < END_OF_FRAME
    ]
    np.testing.assert_allclose(frames.decode(np.array(codes)), greys([0, 80, 160], 8, 8), atol=25)

    (tmp_path / "broken.mp4").write_text("no video")
    for name, message in (("absent.mp4", "there is no file"), ("broken.mp4", "cannot be read as a video")):
        with pytest.raises(UserError, match=rf"bad\.jsonl, line 1: .*{message}"):
            data = write_lines(tmp_path / "bad.jsonl", [{"video": name}])
            fit_frames_for(settings | {"data.train": data})


def test_the_frame_tokenizer_finds_the_patches_that_frames_are_made_of(tokenizer, tmp_path):
    rng = np.random.default_rng(0)
    truth = FrameTokenizer(rng.integers(10, 240, (6, 4, 4, 3)).astype(np.uint8), 12, 4.0)
    clean = truth.decode(rng.integers(6, size=(60, 9)))
    np.testing.assert_array_equal(clean[0, :4, 4:8], truth.codebook[truth.encode(clean)[0, 1]])
    assert FrameTokenizer.fit(clean, 50, 4, 4.0, 0).psnr(clean) == np.inf
    noisy = clean + rng.integers(-5, 6, clean.shape).astype(np.uint8)
    fitted = FrameTokenizer.fit(noisy, 6, 4, 4.0, 0)
    assert fitted.psnr(clean) > 50 and fitted.psnr(noisy) == pytest.approx(10 * np.log10(255**2 / 10), abs=0.3)

    tokenizer.with_frame_tokenizer(fitted.to_json()).save(tmp_path)
    (tmp_path / "other.jinja").write_text("{{ messages }}")
    loaded = Tokenizer.load(tmp_path).with_template(str(tmp_path / "other.jinja"))
    np.testing.assert_array_equal(FrameTokenizer.of(loaded).encode(noisy), fitted.encode(noisy))
    (tmp_path / "frame_tokenizer.json").write_text("{}")
    with pytest.raises(UserError, match="not a valid frame tokenizer"):
        FrameTokenizer.of(Tokenizer.load(tmp_path))
    tokenizer.save(tmp_path)
    assert FrameTokenizer.of(Tokenizer.load(tmp_path)) is None


@pytest.mark.parametrize("kind", ["gif", "mp4", "webm"])
def test_a_file_is_read_at_the_rate_and_cut_to_its_middle(tmp_path, kind):
    file, levels = tmp_path / f"a:b.{kind}", np.arange(0, 240, 30)
    frames = greys(levels, 32, 96)
    frames[:, :, :24] = frames[:, :, -24:] = 255
    if kind == "webm":
        with av.open(str(file), "w") as video:
            stream = video.add_stream("libvpx-vp9", 8, {"lossless": "1"}, height=32, width=96)
            for frame in [*(av.VideoFrame.from_ndarray(each, "rgb24") for each in frames), None]:
                video.mux(stream.encode(frame))
    else:
        write_video(file, frames, 8)
    for fps, most, expected in ((8, None, levels), (4, 3, levels[:6:2]), (16, None, levels.repeat(2))):
        np.testing.assert_allclose(read_video(file, 16, fps, most), greys(expected), atol=4)


def test_a_turned_film_is_read_upright(tmp_path):
    frame = greys([0])[0]
    frame[:8] = 200
    with av.open(str(tmp_path / "a.mp4"), "w") as video:
        stream = video.add_stream("libx264", 4, height=16, width=16)
        stream.set_display_rotation(90)  # anticlockwise, so the top goes to the left
        for each in (av.VideoFrame.from_ndarray(frame, "rgb24"), None):
            video.mux(stream.encode(each))
    np.testing.assert_allclose(read_video(tmp_path / "a.mp4", 16, 4)[0], frame.swapaxes(0, 1), atol=8)


def test_a_gif_of_many_colours_opens_elsewhere(tmp_path):
    frames = np.stack([*np.indices((2, 40, 40))], -1).astype(np.uint8) * 6
    write_video(tmp_path / "a.gif", frames, 4)
    with Image.open(tmp_path / "a.gif") as image:
        assert (image.n_frames, image.info["duration"], image.info["loop"]) == (2, 250, 0)
        np.testing.assert_allclose(np.asarray(image.convert("RGB")), frames[0].astype(int), atol=13)


def test_a_missing_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match="pip install av"):
        read_video(tmp_path / "a.mp4", 16, 4)


def test_the_copying_baseline_reaches_the_entropy_of_clips_that_copy():
    rng = np.random.default_rng(0)
    clips = rng.integers(4, size=(4000, 2, 9))
    clips[:, 1] = np.where(rng.random((4000, 9)) < 0.6, clips[:, 0], clips[:, 1])
    entropy = 9 * (np.log(4) - 0.7 * np.log(0.7) - 0.3 * np.log(0.1)) / 20
    assert copy_loss(clips[:2000], clips[2000:], 4) == pytest.approx(entropy, abs=0.01)


@pytest.mark.slow
def test_the_scripts_train_the_recipe_and_continue_a_clip(tmp_path):
    settings = {"run_dir": tmp_path / "run", "train.steps": 2, "data.eval": ""}
    output = script("train.py", "--config=tiny_video", *flags(settings), XDG_CACHE_HOME=str(tmp_path))
    assert "PSNR" in output and "vision_loss" in output
    clip, model = shutil.copy(tmp_path / "meshlm/shapes/0.mp4", tmp_path), f"--model={tmp_path / 'run'}"
    arguments = ("--caption=a red ball moves left", f"--input={clip}", "--input_frames=2", "--frames=1", "--top_k=5")
    script("serve.py", "video", model, *arguments, f"--output={tmp_path / 'out.gif'}")
    made = read_video(tmp_path / "out.gif", 32, 4)
    assert len(made) == 3 and np.abs(made[:2].astype(int) - read_video(tmp_path / "0.mp4", 32, 4, 2)).mean() < 2
    assert ".gif, .mp4 or .json" in script("serve.py", "video", model, "--output=a.avi", fails=True)
    assert "is the input" in script("serve.py", "video", model, f"--input={clip}", f"--output={clip}", fails=True)
    assert "needs --caption" in script("serve.py", "video", model, "--guidance=3", "--output=a.gif", fails=True)
