import csv
import gzip
import io
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from tiny import read_records

from meshlm.errors import UserError

ROWS = [
    {"prompt": "Où est; le café?", "completion": 'He said "here",\nthen left.'},
    {"prompt": "007", "completion": "NA"},
    {"prompt": "line\u2028separator", "completion": " 空 "},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(ROWS[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def parquet():
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), data)
    return data.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(source, split="train"):
    return [record.values for record in read_records(str(source), split)]


SAME_ROWS = {
    "clean.jsonl": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "empty_rows.jsonl": "\n{}\n" + JSONL.replace("\n", "\n \n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16_no_bom.jsonl": JSONL.encode("utf-16-le"),
    "UPPER.JSONL.GZ": gzip.compress(JSONL.encode()),
    "clean.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "spaced.csv": table().replace("t,c", "t, c").replace('?,"', '?, "').replace(", 空 ", ', " 空 "'),
    "hint.csv": "sep=;\n" + table(";"),
    "excel.CSV": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.csv": table("\t").encode("utf-16"),
    "empty_rows.csv": "\n,\n" + table() + ",\n\n",
    "packed.csv.gz": gzip.compress(table().encode()),
    "clean.parquet": parquet(),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, name):
    assert read(write(tmp_path / name, SAME_ROWS[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', r"a\.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', r"line 2: expected an object"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', r"line 3: not valid JSON"),
        ("a.json", '[{"text": "a"}, 7]', r"row 2: expected an object"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', r"a\.csv, line 4: 3 cells"),
        ("a.csv", "prompt,completion\na\n", r"line 2: 1 cells"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', r"line 2: bad quoting"),
        ("a.csv", "My data,\nprompt,completion\na,b\n", r"line 2: .*header must come first"),
        ("a.csv", "text,text\na,b\n", r"text twice"),
        ("a.csv", "text\ncafé au lait\n".encode("cp1252"), r"line 2: .*Save the file as UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], r"cannot be read"),
        ("a.parquet", "text", r"not a valid Parquet file"),
        ("a.pkl", "text", r"unknown format"),
    ],
)
def test_a_bad_file_names_the_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / name, content))


@pytest.mark.parametrize("end", ["\r\n", "\r", "\r\r\n"])
def test_a_text_keeps_its_blank_lines_with_any_line_end(tmp_path, end):
    assert read(write(tmp_path / "a.txt", f"a{end}{end}b{end}")) == [{"text": "a\n\nb\n"}]


def test_a_very_long_cell_is_read(tmp_path):
    assert read(write(tmp_path / "a.csv", "text\n" + "a" * 200_000)) == [{"text": "a" * 200_000}]


def test_folders_and_globs_are_read_in_name_order_without_notes_or_hidden_files(tmp_path):
    folder = tmp_path / "set"
    for name in ("b.jsonl", "a.jsonl", "sub/c.jsonl", ".cache/d.jsonl", "README.txt", "notes.md"):
        write(folder / name, json.dumps({"text": name}))
    assert [row["text"] for row in read(folder)] == ["a.jsonl", "b.jsonl", "sub/c.jsonl"]
    assert [row["text"] for row in read(folder / "*.jsonl")] == ["a.jsonl", "b.jsonl"]
    assert read(write(tmp_path / "part[1].jsonl", JSONL)) == ROWS
    with pytest.raises(UserError, match="no data files"):
        read(folder / "*.csv")


@pytest.mark.parametrize("typed", ["sets/trian.jsonl", "sets/train", "stes/train", "stes/train.jsonl"])
def test_a_mistyped_path_offers_the_nearest_and_does_not_ask_the_hub(tmp_path, monkeypatch, typed):
    write(tmp_path / "sets/train.jsonl", JSONL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("asked the hub"))
    with pytest.raises(UserError, match=r"data\.eval: no such file.*Did you mean sets/train\.jsonl\?"):
        read_records(typed, key="data.eval")


def test_a_hub_id_is_loaded_with_its_config_and_split(monkeypatch):
    def load_dataset(name, config, split, streaming):
        if (name, config, split) != ("org/name", "en", "test"):
            raise ValueError(f"Unknown split {split}")
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("org/name:en", "test") == ROWS
    with pytest.raises(UserError, match=r"data\.train: org/name:en .*Unknown split dev"):
        read("org/name:en", "dev")


def test_a_saved_data_set_is_read_by_split(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS[:1]), "test": datasets.Dataset.from_list(ROWS[1:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert read(tmp_path, "test") == ROWS[1:]
    with pytest.raises(UserError, match="Did you mean test"):
        read(tmp_path, "tests")
