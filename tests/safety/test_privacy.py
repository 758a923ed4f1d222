"""Users' text stays in the folder that they named."""

import json
import stat
import tempfile
from pathlib import Path
from random import Random

import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects
from safetensors import safe_open
from transformers import AutoTokenizer

import curlora
from curlora.checkpoints.snapshots import Snapshot
from curlora.store.files import write_columns
from tests.callbacks.trainers import make
from tests.safety.project import COMMANDS, SECRET, carry_out, command, contents, rows, watch
from tests.support import write_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def readable(file):
    """A file as text: tables unpacked, and any lists of token ids decoded."""
    if file.suffix == ".parquet":
        return str(pq.read_table(file).to_pydict())
    if file.suffix != ".safetensors":
        return file.read_text(errors="replace")
    with safe_open(file, "pt") as opened:
        notes = json.loads((opened.metadata() or {}).get("curlora", "{}"))
        ids = [opened.get_tensor(key) for key in opened.keys() if key.endswith("tokens")]  # noqa: SIM118
    lists = [*notes.get("sequences", []), *(each.flatten().tolist() for each in ids)]
    return str(notes) + "".join(AutoTokenizer.from_pretrained("base").batch_decode(lists or [[]]))


def holding(text, files):
    return [file for file in files if text in readable(file)]


@pytest.mark.parametrize("seed", range(2))
def test_no_command_puts_a_row_outside_its_folder(project, tmp_path, monkeypatch, seed):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    given, names = contents("."), Random(seed).sample(sorted(COMMANDS), len(COMMANDS))
    for name in names:
        before, first, second = COMMANDS[name]
        for step in (*before, first, second) if seed else (*before, first):
            assert carry_out(step) == 0, step
        Path("out").rename(tmp_path / name)
    assert command("repair harmed --task jan.jsonl --scale 0 --out repaired") in (0, 3)

    assert holding(SECRET, contents(tmp_path / "diff")), "the search must be able to find it"
    cached = contents(constants.HF_ASSETS_CACHE)
    elsewhere = [*cached, *contents(scratch), *(contents(".").keys() - given.keys())]
    assert cached and holding(SECRET, elsewhere) == []
    assert {stat.S_IMODE(file.stat().st_mode) for file in cached} == {0o600}


def test_a_diff_s_own_rows_are_still_measured_only_once(project, measured):
    _, first, second = COMMANDS["diff"]
    command(first)
    measured.clear()
    command(second)  # which puts another model before the first
    assert measured == {"harmed"}


def test_what_an_earlier_release_cached_is_deleted(project):
    cache = Path(constants.HF_ASSETS_CACHE, "curlora")
    write_columns(cache / f"{'a' * 32}.parquet", {"gold": [SECRET]}, "a" * 32)
    Snapshot({}, {"sequences": [], "note": SECRET}).write(cache / f"{'b' * 32}.safetensors")
    command("diff sound --limit 2")
    assert holding(SECRET, contents(cache)) == []


def test_a_trainer_uploads_nothing_of_watch_s(project):
    watch(out=None)
    files = [file.relative_to("trainer").as_posix() for file in contents("trainer")]
    assert holding(SECRET, contents("trainer"))
    # As `Trainer.push_to_hub` chooses them.
    assert list(filter_repo_objects(files, ignore_patterns=["_*", "checkpoint-*"])) == []

    trainer = make("base", "trainer")
    trainer.args.push_to_hub = True
    with pytest.raises(curlora.InputError, match="would upload"):
        curlora.watch(trainer, out="trainer/drift")


@pytest.mark.parametrize(
    "line",
    [
        "export out --out shipped",
        "export out --out shipped --format lora --no-head",
        "export out --out shipped --format merged",
        "repair out/runs/m-seed0/stage-1 --scale 0 --out shipped",
        "repair sound --scale 0.5 --out shipped",
        "repair sound --base ./base --scale 0.5 --out shipped",
    ],
)
@pytest.mark.parametrize("experiment", ["monthly.yaml", "out/experiment.yaml"])
def test_an_export_has_no_path_that_the_user_did_not_give(project, line, experiment):
    assert [command(f"run {file} --out out") for file in ("monthly.yaml", experiment)] == [0, 0]
    assert command(line) in (0, 3)
    [folder] = Path().glob("shipped*")
    assert holding("home-of-alice", contents(folder)) == holding(SECRET, contents(folder)) == []
    if (settings := folder / "adapter_config.json").exists():
        assert json.loads(settings.read_text())["base_model_name_or_path"] == "base"


def test_dropping_the_text_keeps_the_weights_and_the_scores(project, cli, trained_stages):
    command("add monthly.yaml feb.jsonl --out out")
    before = curlora.load_results("out").runs, curlora.predict("out", ["the cat"])
    assert len(holding(SECRET, contents("out"))) > 5
    for name in ("jan", "feb"):
        Path(f"{name}.jsonl").unlink()
    dropping = ("run", "monthly.yaml", "--out", "out", "--set", "store_text=false")
    assert "The weights and the scores are kept" in cli(*dropping).err
    for again in (["--overwrite"], []):
        assert cli(*dropping, *again).code == 0
        assert holding(SECRET, contents("out")) == []
        assert (curlora.load_results("out").runs, curlora.predict("out", ["the cat"])) == before
    assert len(trained_stages) == 2


def private_ridge(**changes):
    settings = json.loads(Path("monthly.yaml").read_text())
    settings |= {"store_text": False, "tasks": settings["tasks"][:1]}
    settings |= {"methods": [{"adapter": "ridge", "features": 16}]} | changes
    Path("monthly.yaml").write_text(json.dumps(settings))


@pytest.mark.parametrize("changes", [{}, {"dev": 4}, {"keep_weights": "last"}], ids=str)
def test_ridge_goes_on_with_neither_the_old_files_nor_their_text(project, cli, changes):
    private_ridge(**changes)
    start = Path("monthly.yaml").read_text()
    assert command("add monthly.yaml feb.jsonl mar.jsonl --out whole") == 0
    Path("monthly.yaml").write_text(start)

    assert command("run monthly.yaml --out out") == 0
    for earlier, month in (("jan", "feb"), ("feb", "mar")):
        Path(f"{earlier}.jsonl").unlink()
        done = cli("add", "monthly.yaml", f"{month}.jsonl", "--out", "out")
        assert done.code == 0 and f"{earlier}: " in done.err
        assert "can no longer be scored" in done.err
    # The weights, since probabilities are calibrated on the held-out rows that are left.
    weights = [
        Path(name, "runs/ridge-seed0/stage-3/weights.safetensors") for name in ("out", "whole")
    ]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    [own], [whole] = (curlora.load_results(name).runs for name in ("out", "whole"))
    diagonal = [
        [s if n == m else None for m, s in enumerate(r)] for n, r in enumerate(whole.scores)
    ]
    assert own.scores == diagonal and own.metrics["forgetting"] is None
    assert holding(SECRET, contents("out")) == []
    assert "[rows-gone]" in cli("report", "out").out
    assert [command(f"gate out {x}") for x in ("--max-drop 1", "--min-score mar=0")] == [3, 0]
    assert command("export out --format merged") == 0


def test_a_month_s_own_test_file_may_be_deleted_with_it(project, cli):
    private_ridge(store_text=True, tasks=[{"name": "jan", "train": "jan.jsonl", "eval": "t.jsonl"}])
    write_rows(Path("t.jsonl"), rows("mood", 10, seed=5))
    command("run monthly.yaml")
    Path("t.jsonl").unlink()
    assert "t.jsonl: there is no such file" in cli("run", "monthly.yaml").err
    Path("jan.jsonl").unlink()
    assert "keeps 10 evaluation rows" in cli("add", "monthly.yaml", "feb.jsonl").err
    assert curlora.load_results("runs/monthly").runs[0].scores[1][0] is not None


def test_replay_without_the_old_file_or_its_text_is_refused(project, cli):
    private_ridge(methods=[{"adapter": "lora", "strategy": "replay"}])
    command("run monthly.yaml")
    Path("jan.jsonl").unlink()
    done = cli("add", "monthly.yaml", "feb.jsonl")
    assert done.code == 2 and "needs it to replay" in done.err
