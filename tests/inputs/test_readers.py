import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import pickle

import datasets
import openpyxl
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from tiny import read_records, script

from meshlm.errors import UserError
from meshlm.inputs.readers.column_names import CONTENT_COLUMNS
from meshlm.inputs.readers.libraries import InMemory
from meshlm.inputs.readers.records import MAX_NESTING, ConflictingValues, ReadOptions, check_nesting, size_of
from meshlm.inputs.sources import DataSource
from meshlm.serving.batch_input import read_requests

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


def workbook(**sheets):
    book, data = openpyxl.Workbook(write_only=True), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data)
    return data.getvalue()


GRID = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]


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
    "packed.jsonl.bz2": bz2.compress(JSONL.encode()),
    "packed.tsv.xz": lzma.compress(table("\t").encode()),
    "packed.parquet.gz": gzip.compress(parquet()),
    "quoted_hint.csv": ('"SEP=;";\n' + table(";")).encode("utf-8-sig"),
    "title.csv": "Support answers\n" + table(),
    "padded_title.csv": "Answers, March;\n;\n" + table(";"),
    "comments.tsv": "# Exported: 1, 2, 3\n# By: me\n" + table("\t"),
    "fenced.csv": f"```csv\n{table()}```\n",
    "blank_lines.csv": "\n" * 50 + table(";"),
    "trailing_separator.csv": table()
    .replace("completion", "completion,")
    .replace("NA", "NA,")
    .replace('."', '.",')
    .replace("空 ", "空 ,"),
    "two_headers.csv": "Asked,Given\n" + table(),
    "joined.csv": table().replace("007", "\ufeffprompt,completion\n007"),
    "clean.xlsx": workbook(Data=GRID),
    "title.xlsx": workbook(Data=[[], [None, "Support answers"], [], *([None, *row] for row in GRID)]),
    "notes.xlsx": workbook(About=[["Exported today"], ["by me"]], May=GRID[:2], June=[GRID[0], *GRID[2:]]),
    "splits.xlsx": workbook(Test=GRID[:2], Train=GRID),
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
        ("a.csv", 'prompt,completion\n"Hi, there" she said\n', r"line 2: bad quoting"),
        ("a.csv", "text\nété\nété\n".encode()[:-2] + b"\n", r"line 3: the text is not valid utf-8"),
        ("a.csv", b"text\ncaf\xe9\n" + b"a\n" * 99_000 + "é".encode(), r"line 2: the text is not valid utf-8"),
        ("a.jsonl", b'{"text": "a"}\r{"text": "b\xffc"}', r"line 2: the text is not valid utf-8"),
        ("a.xlsx", "text", r"not a valid workbook"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], r"cannot be read"),
        ("a.parquet", "text", r"not a valid Parquet file"),
        ("a.pkl", "text", r"unknown format"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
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


@pytest.mark.parametrize(
    "text", ["café", "It’s “fine” – 5 €", "Größe, „Spaß“", "¿Qué año?", "Não há ações", "« Où ça ? », créée à Noël"]
)
def test_windows_1252_gives_the_clean_rows_in_every_reader(tmp_path, text):
    line = json.dumps({"text": text}, ensure_ascii=False)
    for name, content in {"a.csv": f'text\n"{text}"', "a.txt": text, "a.jsonl": line}.items():
        assert read(write(tmp_path / name, content.encode("cp1252"))) == [{"text": text}]
    late = write(tmp_path / "late.jsonl.gz", gzip.compress(f'{{"text": "{"a" * 200_000}"}}\n{line}'.encode("cp1252")))
    assert read(late)[1] == list(read_requests(late))[1].fields == {"text": text}


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "да"),
        ("cp1250", "Jak się masz? Dziękuję, bardzo dobrze, żółć"),
        ("cp1250", "Příliš mnoho lidí"),
        ("cp1254", "Nasılsın"),
        ("gbk", "你好吗"),
        ("cp932", "こんにちは"),
        ("mac_roman", "Il est déjà là"),
        ("cp850", "Schön"),
    ],
)
def test_another_code_page_is_never_guessed_and_is_read_when_named(tmp_path, encoding, text):
    file = write(tmp_path / "a.tsv", f"text\n{text}\n".encode(encoding))
    with pytest.raises(UserError, match=r"line 2: .*data\.encoding"):
        read(file)
    write(tmp_path / "b.tsv", f"text\n{text}\n")
    source = DataSource(str(tmp_path), options=ReadOptions(encoding=encoding))
    assert [record.values for _, record in source.records()] == [{"text": text}] * 2


@pytest.mark.parametrize(
    "cells", [['"Hi" she said', '"Yes"'], ['"Hi', "a", 'there" b'], ["a" * 70_000, '"Hi" she said', "b"], ['"Hi']]
)
def test_quotes_in_a_tsv_file_that_does_not_quote_are_text(tmp_path, cells):
    file = write(tmp_path / "a.tsv", "prompt\tcompletion\n" + "".join(f"{cell}\tx\n" for cell in cells))
    assert read(file) == [{"prompt": cell, "completion": "x"} for cell in cells]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("body,kind\nhello,text\n", [{"body": "hello", "kind": "text"}]),
        ("body\na; b\nc; d\n", [{"body": "a; b"}, {"body": "c; d"}]),
        ("My stories\n\ntext\na\n", [{"text": "a"}]),
        ("My data\nq;a\n1;2\n", [{"q": "1", "a": "2"}]),
        (",text,,id\n0,a,b,c\n", [{"text": "a", "column 3": "b", "id": "c"}]),
    ],
)
def test_no_row_is_taken_for_a_title_and_no_cell_is_lost(tmp_path, content, rows):
    assert read(write(tmp_path / "a.csv", content)) == rows


def test_numbers_and_dates_are_given_as_written(tmp_path):
    (row,) = read(write(tmp_path / "a.jsonl", '{"a": 19.90, "b": 1e3, "c": 0.5, "d": 7}'))
    assert [*map(str, pickle.loads(pickle.dumps(row)).values())] == ["19.90", "1e3", "0.5", "7"] and row["a"] == 19.9
    cells = [42, 0.1 + 0.2, datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 3, 4), "007"]
    (row,) = read(write(tmp_path / "a.xlsx", workbook(Data=[list("abcde"), cells])))
    assert [*map(str, row.values())] == ["42", "0.3", "2024-01-02", "2024-01-02 03:04:00", "007"]


def test_columns_of_one_name_are_one_value_if_they_agree(tmp_path):
    names, cells = ["text", "note", "text", "note"], ["a", "b", "a", "c"]
    pyarrow.parquet.write_table(pyarrow.table([[cell] for cell in cells], names), tmp_path / "a.parquet")
    write(tmp_path / "a.csv", "text,note,text,note\na,b,a,c\n")
    write(tmp_path / "a.jsonl", '{"text": "a", "note": "b", "text": "a", "note": "c"}')
    write(tmp_path / "a.xlsx", workbook(Data=[names, cells]))
    rows = read(tmp_path) + [each.values for each in read_records(InMemory(pandas.DataFrame([cells], columns=names)))]
    assert rows == [{"text": "a", "note": ("b", "c")}] * 5 and all(
        type(row["note"]) is ConflictingValues for row in rows
    )
    (row,) = read(write(tmp_path / "b.jsonl", '{"messages": [{"content": "a", "content": "b"}]}'))
    assert row["messages"] == ConflictingValues(([{"content": "a"}], [{"content": "b"}]))


def test_tool_calls_from_arrow_have_only_their_own_arguments(tmp_path):
    arguments = ({"city": "Oslo"}, {"days": 2, "units": [None, "C"]})
    rows = [{"messages": [{"tool_calls": [{"arguments": each}]}], "system": None} for each in arguments]
    padded = pyarrow.Table.from_pylist(rows)
    assert padded.to_pylist() != rows
    pyarrow.parquet.write_table(padded, tmp_path / "a.parquet")
    pyarrow.feather.write_feather(padded, tmp_path / "a.arrow")
    (whole := datasets.Dataset(padded)).save_to_disk(tmp_path / "saved")
    in_memory = map(InMemory, (whole, whole.to_iterable_dataset(), padded.to_pandas()))
    for source in (*(str(tmp_path / name) for name in ("a.parquet", "a.arrow", "saved")), *in_memory):
        assert [record.values for record in read_records(source)] == rows
    assert read(write(tmp_path / "a.json", json.dumps(padded.to_pylist()))) == padded.to_pylist()


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "test.csv"),
        ("my_training-1.csv", "sub/train2.csv", "dev.csv", "final eval.csv"),
        ("train/a.csv", "train/test.csv", "x/val_2/b.csv"),
        ("data/train-00000-of-00001.csv", "data/test_sft-00000-of-00001.csv"),
        ("contest.csv", "restraint.csv"),
    ],
)
def test_a_folder_has_the_splits_that_datasets_finds(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("set")
    for name in names:
        write(folder / name, f"text\n{name}\n")
    patterns = datasets.data_files.get_data_patterns(str(folder))
    for split, files in datasets.data_files.DataFilesDict.from_patterns(patterns, str(folder)).items():
        assert [str(folder / row["text"]) for row in read(folder, str(split))] == sorted(files)


def test_no_file_of_a_folder_is_skipped_in_silence(tmp_path, caplog):
    write(tmp_path / "train.jsonl", JSONL)
    with pytest.raises(UserError, match="no split 'test', only train"):
        read(tmp_path, "test")
    write(tmp_path / "more.xlsx", workbook(Data=GRID))
    write(tmp_path / "more.jsonl.bz2", bz2.compress(JSONL.encode()))
    write(tmp_path / "more.avro", "")
    assert read(tmp_path) == ROWS * 3 and "not read: more.avro" in caplog.text
    write(tmp_path / "test.jsonl", JSONL)
    with pytest.raises(UserError, match=r"do not tell which one more\.jsonl\.bz2 is in"):
        read(tmp_path)
    assert read(tmp_path / "**") == ROWS * 4


def test_slices_are_those_of_datasets(tmp_path):
    rows = [{"text": str(number)} for number in range(25)]
    for name, part in {"train-0": rows[:7], "train-1": rows[7:], "test": rows[:3]}.items():
        write(tmp_path / "set" / f"{name}.jsonl", "\n".join(map(json.dumps, part)))
    file = write(tmp_path / "all.csv", "text\n" + "\n".join(row["text"] for row in rows))
    theirs = datasets.load_dataset_builder(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))
    theirs.download_and_prepare()
    for split in ("train[:90%]", "train[90%:]", "train[10%:50%]", "train[-3:]", "train[:2]+train[20:99]"):
        expected = theirs.as_dataset(split).to_list()
        assert read(tmp_path / "set", split) == read(file, split) == expected
        assert [record.values for record in read_records(InMemory(rows), split)] == expected
    assert read(tmp_path / "set", "test+train[:1]") == theirs.as_dataset("test+train[:1]").to_list()
    for split, message in {"train[:0.9]": "is not like", "train[30:]": "no rows", "train+test": "twice"}.items():
        with pytest.raises(UserError, match=message):
            read(file, split)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [0, value] if depth < 1000 else [value]
    return value


def test_nesting_is_limited_without_recursion(tmp_path):
    check_nesting(nested(MAX_NESTING), "here")
    assert size_of(nested(5000)) == 0
    deep = [write(tmp_path / f"{depth}.jsonl", f'{{"a": {"[" * depth}{"]" * depth}}}') for depth in (100, 900, 5000)]
    for source in (*map(str, deep), InMemory([{"a": nested(5000)}]), InMemory([{"a": nested(MAX_NESTING)}])):
        with pytest.raises(UserError, match=r"(line|row) 1: .*nested more than 100 deep"):
            read_records(source)


REFUSES_QUICKLY = """
import resource, sys, time
from pathlib import Path
from meshlm.errors import UserError
from meshlm.inputs.readers.shards import open_shards
from meshlm.inputs.readers.records import ReadOptions
from meshlm.serving.batch_input import read_requests
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for file in sorted(Path(sys.argv[1]).iterdir()):
    began = time.process_time()
    try:
        is_batch = "batch" in file.name
        rows = read_requests(file) if is_batch else open_shards(str(file), "train", "", ReadOptions())[0].read()
        print(file, "has", sum(1 for _ in rows))
    except UserError as error:
        print(error, f"[{time.process_time() - began:.1f}]")
"""


@pytest.mark.slow
def test_input_past_a_limit_is_refused_within_seconds_and_two_gigabytes(tmp_path):
    def packed(start, unit, megabytes, compress=gzip.compress):
        return compress(start) + compress(unit * (10**7 // len(unit))) * (megabytes // 10)

    corner, names = openpyxl.Workbook(), [f"c{number}" for number in range(40_000)]
    corner.active["A1"] = corner.active["XFD5000"] = "text"
    corner.save(stray := io.BytesIO())
    cases = {
        "batch_line.jsonl.gz": (packed(b'{"prompt": "', b"a", 2000), "larger than data.max_row_bytes"),
        "batch_array.json.gz": (packed(b'[{"prompt": "', b"a", 2000), "larger than data.max_row_bytes"),
        "batch_returns.jsonl.gz": (packed(b"", b"\r", 200), "white-space"),
        "returns.csv.gz": (packed(b"text\n", b"\r", 200), "white-space"),
        "returns.txt.gz": (packed(b"a", b"\r", 200), "white-space"),
        "lines.jsonl.gz": (packed(b"", b"\n", 200), "white-space"),
        "commas.csv.gz": (packed(b"text,id\n", b",\n", 200), "empty rows"),
        "bomb.txt.zst": (packed(b"", b"a ", 20_000, zstandard.compress), "times its size"),
        "wide.csv": (",".join(names), "40,000 columns"),
        "wide.jsonl": (json.dumps(dict.fromkeys(names, 1)), "40,000 columns"),
        "corner.xlsx": (stray.getvalue(), "more than 1 GB"),
    }
    for name, (content, _) in cases.items():
        write(tmp_path / name, content)
    lines = [line for line in script("-c", REFUSES_QUICKLY, str(tmp_path)).splitlines() if str(tmp_path) in line]
    for line, name in zip(lines, sorted(cases), strict=True):
        assert cases[name][1] in line and float(line.rpartition("[")[2][:-1]) < 20, line


def test_data_that_looks_like_a_header_is_not_taken_for_one(tmp_path):
    (file := tmp_path / "rows.csv").write_text('src,tgt\n"One\n\nQuestion\n",Eins\n')
    assert [each.values for each in read_records(str(file))] == [{"src": "One\n\nQuestion\n", "tgt": "Eins"}]
    file.write_text("english,german\n" + "dog,Hund\n" * 5 + "input,Output\n")
    assert [each.values["english"] for each in read_records(str(file))] == ["dog"] * 5 + ["input"]


def test_the_columns_that_decide_which_rows_are_held_out_never_change():
    """A run that holds out a share of its rows could not resume with another set."""
    assert sorted(CONTENT_COLUMNS) == [
        "answer", "caption", "chosen", "chosen_ids", "completion", "content", "context", "conversation",
        "conversations", "input", "input_ids", "instruction", "messages", "non_preferred_output", "output",
        "preferred_output", "prompt", "prompt_ids", "question", "rejected", "rejected_ids", "response", "text", "video",
    ]  # fmt: skip
