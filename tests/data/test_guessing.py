"""Guessing a task's settings, tested through `curlora init`."""

import json
import shutil

import pytest

from tests.data.helpers import write, write_workbook
from tests.released.experiments import TEMPLATE
from tests.support import task_rows, write_rows


@pytest.fixture
def init(cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *files, model=tiny_model: cli(
        "init", *files, "--model", model, "--data-dir", tmp_path
    )


def first_rows(cli, file="experiment.yaml"):
    tasks = json.loads(cli("check", file, "--json", "--rows", 1).out)["tasks"]
    firsts = {task["name"]: task["train"]["first_rows"][0] for task in tasks}
    return {name: (*row["texts"], row["label"]) for name, row in firsts.items()}


def test_from_exports_to_a_report(init, cli, tmp_path):
    rows = task_rows("mood", 30)
    lines = [
        f"{n};2024-03-0{n % 3 + 1} 10:00;{row['text']};{row['label']};{'xyz'[n % 3]}"
        for n, row in enumerate(rows)
    ]
    header = "Report\nId;Opened;What they wrote;Final Category;Desk\n"
    write(tmp_path / "cola.csv", header + "\n".join([*lines, "31;;no label yet;;x"]), "utf-16")
    write_workbook(tmp_path / "2024.xlsx", Sheet=[("a: b", "#"), *(it.values() for it in rows)])
    for role in ("train", "test"):
        write_rows(tmp_path / f"things_{role}.jsonl", task_rows("thing", 12, seed=role))

    done = init("cola.csv", "2024.xlsx", "things_test.jsonl", "things_train.jsonl")
    assert done.code == 0
    assert "label: " + '"Final Category"' in done.out
    assert "it could also be Desk" in done.out
    assert "line 33: skipped for having no label" in done.out
    assert "eval: things_test.jsonl" in (tmp_path / "experiment.yaml").read_text()
    read = first_rows(cli)
    assert list(read) == ["cola", "2024", "things"]
    assert {read["cola"], read["2024"]} <= {tuple(row.values()) for row in rows}
    assert cli("run", "experiment.yaml", "--method", "frozen", "--out", "out").code == 0


def test_a_file_with_no_header_and_files_to_generate_from(init, cli, tmp_path, tiny_model):
    write(tmp_path / "bare.csv", "".join(f"{n % 2},{n},the text of row {n}\n" for n in range(10)))
    write_rows(tmp_path / "qa.jsonl", [{"prompt": f"{n}+0", "completion": n} for n in range(9)])
    turns = [[{"role": it, "content": str(n)} for it in ("user", "assistant")] for n in range(9)]
    write_rows(tmp_path / "chat.jsonl", [{"messages": it} for it in turns])
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    done = init("bare.csv", "qa.jsonl", "chat.jsonl", "--out", "sub/mine.yaml", model=model)
    assert "2 of 10 rows are held out" in done.out
    read = first_rows(cli, "sub/mine.yaml")
    assert read["bare"][0].startswith("the text of row")
    assert read["qa"][0] == f"{read['qa'][1]}+0"
    assert read["chat"][0] == read["chat"][1]


def test_an_unclear_file_gets_an_entry_to_mend_and_nothing_is_replaced(init, tmp_path):
    path = write(tmp_path / "a.csv", 'text,label\n"one,a\ntwo,b\n')
    assert "no such file" in init("b.csv").err
    assert not (tmp_path / "experiment.yaml").exists()
    done = init(path)
    assert done.code == 2
    assert "quotes: false" in done.err
    assert "train: a.csv" in (tmp_path / "experiment.yaml").read_text()
    assert "--overwrite" in init(path).err
    assert "one of the data files" in init(path, "--out", path, "--overwrite").err
