"""A damaged or missing file is named, and the cure that the message gives works."""

import shutil

import numpy as np
import pytest

import curlora
from curlora import InputError
from curlora.store.files import read_table, write_columns
from tests.support import observations, run

RUN = "runs/lora-4-seed0"
FILES = [
    *("manifest.json", "inputs/eval/mood.parquet", f"{RUN}/run.json", f"{RUN}/stage-1/stage.json"),
    *(f"{RUN}/stage-{n}/{name}.parquet" for n in (1, 2) for name in ("steps", "predictions-mood")),
    f"{RUN}/stage-0/perplexity-prose.parquet",
]


@pytest.fixture
def out(experiment, tmp_path):
    experiment["methods"] = [{"adapter": "lora", "rank": 4}]
    run(experiment, tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("name", FILES)
def test_deleting_a_damaged_file_and_running_again_brings_it_back(
    experiment, out, name, trained_stages
):
    before = observations(out)
    (out / name).write_bytes(b"damaged")
    with pytest.raises(InputError, match=f"{name}: is damaged.*delete it and run"):
        curlora.load_results(out)
    (out / name).unlink()
    [result] = run(experiment, out).runs
    assert (result.status, observations(out)) == ("done", before)
    assert (out / name).exists()
    assert bool(trained_stages) == name.endswith(("steps.parquet", "stage.json"))


def test_a_lost_file_is_named_and_fails_the_gate(out):
    (out / RUN / "stage-2/predictions-mood.parquet").unlink()
    results = curlora.load_results(out)
    assert results.runs[0].status == "unfinished"
    [finding] = [finding for finding in results.findings if finding.code == "runs-missing"]
    assert f"{RUN}/stage-2/predictions-mood.parquet" in finding.message
    assert not curlora.gate(out, max_drop=1).passed


def test_a_lost_file_without_its_weights_is_redone_on_request(experiment, out):
    before = observations(out)
    for name in ("weights.safetensors", "predictions-mood.parquet"):
        (out / RUN / "stage-1" / name).unlink()
    with pytest.raises(InputError, match=r"predictions-mood.parquet is lost.*--overwrite"):
        run(experiment, out)
    run(experiment, out, overwrite=True)
    assert observations(out) == before


def test_no_flipped_bit_is_believed(tmp_path):
    columns = {"log_likelihood": np.linspace(-90, -80, 6), "gold": list("abcabc")}
    write_columns(file := tmp_path / "a.parquet", columns, "key", classes=["good", "bad"])
    whole, expected = file.read_bytes(), read_table(file, "key")
    for place in range(len(whole)):
        flipped = whole[place] ^ 1 << place % 8
        file.write_bytes(whole[:place] + bytes([flipped]) + whole[place + 1 :])
        try:
            found = read_table(file, "key")
        except InputError:
            continue
        if found is not None:
            assert found.equals(expected), place
            assert found.schema.metadata[b"curlora"] == expected.schema.metadata[b"curlora"]


def test_damaged_weights_come_back_by_the_cure_that_is_named(experiment, out):
    before = observations(out)
    (out / RUN / "stage-1/weights.safetensors").write_bytes(b"damaged")
    with pytest.raises(InputError, match="delete the folder stage-1 and run"):
        curlora.predict(out, ["a cat"], stage=1)
    shutil.rmtree(out / RUN / "stage-1")
    run(experiment, out)
    assert observations(out) == before
