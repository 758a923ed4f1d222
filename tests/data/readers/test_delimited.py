"""Reading CSV and TSV files."""

import csv
import gzip
import io
import random
import re

import pytest

from curlora.data.readers import grid
from curlora.errors import InputError
from tests.data.helpers import CLEAN, pairs, read_task, write

PIECES = [
    "good",
    "NA",
    "null",
    "007",
    "1.0",
    "café",
    "5 €",
    ",",
    ";",
    "|",
    '"',
    "'",
    "\\",
    "\n",
    "#",
]
SPELLINGS = {
    "positive": ["positive", "Positive", " positive", "POSITIVE "],
    "negative": ["negative", "Negative", "negative "],
}


@pytest.mark.parametrize("seed", range(150))
def test_a_table_in_a_random_dialect_reads_back(tmp_path, seed):
    draw = random.Random(seed)
    texts = [" ".join(["x", *draw.choices(PIECES, k=draw.randint(0, 6)), "y"]) for _ in range(12)]
    rows = [*zip([*texts, "NA", "007"], ["positive", "negative"] * 7, strict=True)]
    columns = draw.sample(["text", "label", "id"], k=3)[:: draw.choice([1, -1])]
    separator, end = draw.choice(",;\t|"), draw.choice(["\n", "\r\n", "\r"])
    out = io.StringIO()
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(out, delimiter=separator, quoting=quoting, lineterminator="\n")
    writer.writerows(draw.choice([[], [["Export, March"], []], [["Made", "today", ""]]]))
    writer.writerow([draw.choice([name, name.upper(), f" {name.title()} "]) for name in columns])
    for number, (text, label) in enumerate(rows):
        spelled = draw.choice(SPELLINGS[label]) if number > 1 else label
        cells = {"text": text, "label": spelled, "id": number}
        writer.writerow([cells[name] for name in columns])
        writer.writerows(draw.choice([[], [], [], [[]], [["", "", ""]]]))
    encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
    content = out.getvalue().replace("\n", end).encode(encoding)
    name = draw.choice(["a.csv", "a.tsv", "a.TXT", "a.csv.gz"])
    path = write(tmp_path / name, gzip.compress(content) if name.endswith("gz") else content)
    assert pairs(read_task(path).train) == rows


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\ntext;label\na fine film;positive\na dull film;negative\nwell made;positive",
        "text,label\na fine film,positive,\na dull film,negative,,\nwell made,positive\n\x1a",
        ",text,label\n0,a fine film,positive\n1,a dull film,negative\n2,well made,positive",
        'label, text\npositive,"a fine film"\nnegative, a dull film\npositive, "well made"',
        "text,label,note\na fine film,positive\na dull film,negative,x\nwell made,positive",
    ],
)
def test_what_people_save_reads_as_the_clean_file(tmp_path, content):
    assert pairs(read_task(write(tmp_path / "a.csv", content)).train) == CLEAN


def test_skipped_lines_are_named(tmp_path):
    content = "March\ntext,label\na fine film,positive\n\ufefftext,label\na dull film,negative\n"
    data = read_task(write(tmp_path / "a.csv", content))
    assert [row.where[-6:] for row in data.train.examples] == ["line 3", "line 5"]
    assert 'from "March"' in data.notices[0]
    assert "repeated (line 4)" in data.notices[1]


def test_long_files_read_the_same_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "_BATCH_CELLS", 8)
    rows = [(f"text\n{number}", "ab"[number % 2]) for number in range(13)]
    content = "text,label\n" + "".join(f'"{text}",{label}\n' for text, label in rows)
    train = read_task(write(tmp_path / "a.csv", content)).train
    assert pairs(train) == rows
    assert train.examples[-1].where.endswith("line 26")


STRAY = 'text\tlabel\none\ta\n"two\tb\nthree\ta\nfour{}\tb\nfive\ta\n'


@pytest.mark.parametrize("separator", "\t,;")
def test_two_stray_quotes_never_turn_five_rows_into_three(tmp_path, separator):
    path = write(tmp_path / "a.txt", STRAY.format('"').replace("\t", separator))
    with pytest.raises(InputError, match=r"line 3: a quote joins lines 3 to 5.*quotes: false"):
        read_task(path)
    assert len(read_task({"path": path, "quotes": False}).train) == 5
    assert len(read_task({"path": path, "quotes": True}).train) == 3


def test_stray_quotes_are_seen_when_the_label_comes_first(tmp_path):
    path = write(tmp_path / "a.csv", 'label,text\na,one\nb,"two\na,three"\nb,four\n')
    with pytest.raises(InputError, match="joins lines 3 to 4"):
        read_task(path)


@pytest.mark.parametrize("end", ["", '" or so'])
def test_a_tsv_that_was_never_quoted_keeps_its_quotes(tmp_path, end):
    data = read_task(write(tmp_path / "a.tsv", STRAY.format(end)))
    assert [text for text, _ in pairs(data.train)] == ["one", '"two', "three", f"four{end}", "five"]
    assert "read as ordinary text" in data.notices[0]


def test_a_tsv_with_other_bare_quotes_keeps_those_around_a_whole_text(tmp_path):
    path = write(tmp_path / "a.tsv", 'text\tlabel\n"Never again"\ta\nhe said "no"\tb\n')
    assert pairs(read_task(path).train) == [('"Never again"', "a"), ('he said "no"', "b")]


def test_prose_with_a_comma_on_each_line_is_one_row_and_is_mentioned(tmp_path):
    path = write(tmp_path / "a.csv", 'text,label\n"Hello, you\nthanks",a\nbye,b\n')
    data = read_task(path)
    assert pairs(data.train) == [("Hello, you\nthanks", "a"), ("bye", "b")]
    assert "line 2: a quoted cell runs over several lines" in data.notices[0]
    assert not read_task({"path": path, "quotes": True}).notices


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\none,a\n"two,b\nthree,a\n', "line 3: a quoted cell is never closed"),
        ('text,label\none,a\n"say "hi"",b\n', "line 3: a quoted cell goes on after"),
        ("text,label\none,a\ntwo, or so,b\n", "line 3: has 3 cells, and there are 2 columns"),
        ("text,label,note\none,a,\nx,b,\ntwo, or so,b,\n", "line 4: has 4 cells"),
        ("text,label,text\none,a,x\ntwo,b,y\n", 'several columns are called "text"'),
        ("one,a\ntwo,b\n", "`columns` if there is no header"),
        ("text,label\n", "there are no rows"),
        ("", "there are no rows"),
        ("<!DOCTYPE html><p>Sign in", "is a web page"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (bytes(range(256)) * 9, "is not a text file"),
        (gzip.compress(b"text,label\n" * 99, mtime=0)[:-9], "damaged or cut off"),
        ("text,label\nx,a\n".encode("utf-16")[:-1], "line 2: is not utf-16"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"a\.csv.*{re.escape(message)}"):
        read_task(write(tmp_path / "a.csv", content))


def test_settings_decide_what_detection_cannot(tmp_path):
    path = write(tmp_path / "a.csv", "text,label\nx~y\n" + "\n".join(map("~".join, CLEAN)))
    source = {"path": path, "separator": "~", "header": 2}
    assert pairs(read_task(source, text="x", label="y").train) == CLEAN
    write(path, "\n".join(map(";".join, CLEAN)))
    assert pairs(read_task({"path": path, "columns": ["text", "label"]}).train) == CLEAN
    with pytest.raises(InputError, match="`sheet` has no effect"):
        read_task({"path": path, "sheet": "x"})


def test_other_scripts_are_not_read_as_windows_1252(tmp_path):
    good, bad = "хороший фильм", "плохой фильм"
    path = write(tmp_path / "a.csv", f"text,label\n{good},a\n{bad},b\n", "cp1251")
    assert pairs(read_task(path).train) == [(good, "a"), (bad, "b")]
    assert pairs(read_task({"path": path, "encoding": "cp1251"}).train)[0][0] == good


def test_one_windows_byte_does_not_garble_a_utf8_file(tmp_path):
    path = write(tmp_path / "a.csv", "text,label\ncafé ✓,a\n".encode() + b"th\xe9,b\n")
    with pytest.raises(InputError, match=r"a\.csv, line 3: is not utf-8 text"):
        read_task(path)
