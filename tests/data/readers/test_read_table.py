"""Detecting a file's format from its content."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curlora.errors import InputError
from tests.data.helpers import CLEAN, RECORDS, pairs, read_task, write, write_workbook


def test_every_kind_of_file_may_be_gzipped_or_misnamed(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    write_workbook(tmp_path / "a.xlsx", Sheet1=[("text", "label"), *CLEAN])
    write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, RECORDS)))
    for path in list(tmp_path.iterdir()):
        packed = write(tmp_path / f"{path.name}.gz", gzip.compress(path.read_bytes()))
        renamed = write(tmp_path / f"{path.name}.csv", path.read_bytes())
        for each in (path, packed, renamed):
            assert pairs(read_task(each).train) == CLEAN


@pytest.mark.parametrize("content", [b"PAR1 and no more", b"PK\x03\x04 and no more"])
def test_a_cut_off_binary_file(tmp_path, content):
    with pytest.raises(InputError, match=r"not a whole Parquet file|cannot be read as a workbook"):
        read_task(write(tmp_path / "a", content))
