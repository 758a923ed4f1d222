"""Inputs above a size limit are refused before they use much memory."""

import gzip
import json
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curlora.data.readers import files
from curlora.errors import InputError
from tests.data.helpers import read_task, rows_with, write, write_workbook

READ_AND_PRINT_ARROW_PEAK = """
import sys
from pathlib import Path

import pyarrow as pa

from curlora.data.readers import read_table
from curlora.errors import InputError

try:
    read_table(Path(sys.argv[1]))
except InputError as error:
    print(error)
print(pa.default_memory_pool().max_memory())
"""


def read_in_subprocess(path):
    """Return the error message and Arrow's peak memory in bytes.

    tracemalloc does not see Arrow's allocations, and Arrow's own peak cannot be reset, so in this
    process it would include earlier tests.
    """
    command = [sys.executable, "-c", READ_AND_PRINT_ARROW_PEAK, str(path)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    message, _, peak = output.strip().rpartition("\n")
    return message, int(peak)


def refused_within(megabytes, path, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read_task(path)
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()


def test_a_file_above_the_limit(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(2_000_000_001)  # sparse, so it takes no room
    refused_within(5, tmp_path / "a.csv", "more than 2,000,000,000 bytes")


def test_compressed_files_count_at_their_full_size(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 20_000_000)
    packed = write(tmp_path / "a.csv.gz", gzip.compress(b"x,a\n" * 250_000) * 500)
    book = write_workbook(tmp_path / "a.xlsx", Sheet=[["x" * 30_000]] * 700)
    for path in (packed, book):
        refused_within(10, path, "more than 20,000,000 bytes")


def test_too_many_lines_even_if_they_are_blank(tmp_path):
    path = write(tmp_path / "a.csv.gz", gzip.compress(b"\n" * 1_000_000) * 1000)
    refused_within(10, path, "more than 20,000,000 lines")


def test_a_parquet_file_counts_each_use_of_a_repeated_text(tmp_path):
    texts = pa.DictionaryArray.from_arrays([0] * 30_000, ["x" * 100_000])
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", store_schema=False)
    refused_within(20, tmp_path / "a.parquet", "more than 2,000,000,000 bytes")
    message, peak = read_in_subprocess(tmp_path / "a.parquet")
    assert 0 < peak < 1e9  # the expanded column would take 3e9
    assert "more than 2,000,000,000 bytes" in message


def test_a_cell_in_a_workbooks_far_corner(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", Sheet={"A1": "text", "XFD1048576": "oops"})
    refused_within(10, path, "column XFD and row 1,048,576")


def test_a_cell_above_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_CELL_CHARACTERS", 100_000)
    line = gzip.compress(b"text,label\n") + gzip.compress(b"x" * 1_000_000) * 40
    refused_within(10, write(tmp_path / "a.csv.gz", line), "line 2: has more than 100,000")
    line = gzip.compress(b'{"text": "') + gzip.compress(b"x" * 1_000_000) * 40
    refused_within(10, write(tmp_path / "a.json.gz", line), "line 1: has more than 100,000")
    lines = write(tmp_path / "a.csv", 'text,label\n"' + "some words\n" * 20_000)
    refused_within(10, lines, "line 2: has more than 100,000")
    rows = [*rows_with("ab"), {"text": "x" * 100_001, "label": "a"}]
    refused_within(10, write(tmp_path / "a.json", json.dumps(rows)), "row 3: has more than")


def test_a_long_cell_below_the_limit_is_read(tmp_path):
    text = "word, " * 100_000
    path = write(tmp_path / "a.csv", f'text,label\n"{text}",a\nshort,b\n')
    assert read_task(path).train.examples[0].texts == (text,)


def test_too_many_classes_or_columns(tmp_path):
    with pytest.raises(InputError, match="the limit is 10,000 classes"):
        read_task(rows_with([*range(10_001)] * 3))
    with pytest.raises(InputError, match="more than 2,000 columns"):
        read_task(write(tmp_path / "a.csv", "text,label" + ",x" * 1999))
