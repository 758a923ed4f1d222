"""Reading the texts that perplexity is measured on."""

import gzip

import pytest

from curlora.config import load_experiment
from curlora.data.inputs import load_inputs
from curlora.errors import InputError
from tests.data.helpers import rows_with, write


def read_texts(perplexity):
    task = {"name": "t", "train": rows_with("ab"), "eval": rows_with("ab")}
    return load_inputs(
        load_experiment({"model": "m", "tasks": task, "perplexity": perplexity}), None
    )


def test_several_named_texts_from_files_a_folder_and_a_column(tmp_path):
    folder = tmp_path / "docs"
    (folder / "a").mkdir(parents=True)
    write(folder / "b.md", "café\r\nthé", "cp1252")
    write(folder / "a" / "z.txt", "first", "utf-16")
    write(folder / "logo.png", b"\x89PNG")
    write(folder / ".hidden.txt", "never")
    table = write(tmp_path / "mail.txt", "id\tBody\n1\tNA\n2\ttwo\n")
    packed = write(tmp_path / "book.txt.gz", gzip.compress(b"a, b\n"))
    inputs = read_texts([folder, packed, {"name": "ours", "source": table, "column": "body"}])
    assert {name: it.text for name, it in inputs.texts.items()} == {
        "docs": "first\n\ncafé\nthé",
        "book": "a, b\n",
        "ours": "NA\n\ntwo",
    }
    assert "logo.png" in inputs.notices[0]
    assert "Windows-1252" in inputs.notices[1]


def test_a_text_that_cannot_be_used(tmp_path):
    with pytest.raises(InputError, match=r"holds no \.txt or \.md file"):
        read_texts(tmp_path)
    with pytest.raises(InputError, match="there is no text"):
        read_texts(write(tmp_path / "a.txt", " \n"))
    with pytest.raises(InputError, match="`join` has no effect"):
        read_texts({"source": write(tmp_path / "a.txt", "words"), "join": " "})
    with pytest.raises(InputError, match=r'no such file\. Did you mean "a\.txt"'):
        read_texts(tmp_path / "aa.txt")
