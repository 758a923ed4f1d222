"""An amendment is atomic and recorded, and what it takes out leaves the folder."""

import os
import shutil
from itertools import count
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import curlora
from curlora.store.transaction import finish_changes
from tests.experiment.amending.months import FOLDER, answers, contents, rows, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def stored_text():
    found = []
    for file, content in contents().items():
        is_table = file.suffix == ".parquet"
        found.append(
            str(pq.read_table(file).to_pydict()) if is_table else content.decode("latin-1")
        )
    return "\n".join(found)


def test_a_kill_at_any_moment_leaves_the_folder_as_before_or_as_after(team, monkeypatch):
    team.month(rows(8, 0))
    team.month(rows(8, 1))
    before, moments, numbers = contents(), [], count()

    def copy_first(original):
        def call(*arguments, **options):  # a kill leaves just what is on the disk
            moments.append(shutil.copytree(FOLDER, f"killed-{next(numbers)}"))
            return original(*arguments, **options)

        return call

    with monkeypatch.context() as patched:
        for name in ("replace", "rename", "unlink"):
            patched.setattr(os, name, copy_first(getattr(os, name)))
        team.amend("--remove", write("a.csv", rows(2, 0)), "--rename", "joy=pets", "--drop-text")

    def records(files, root):
        named = {file.relative_to(root): content for file, content in files.items()}
        is_derived = ("results.json", "report.html")
        return {
            k: v for k, v in named.items() if ".curlora" not in str(k) and k.name not in is_derived
        }

    states, seen = [records(before, FOLDER), records(contents(), FOLDER)], []
    for copy in moments:
        curlora.load_results(copy)
        seen.append(states.index(records(contents(copy), copy)))
    assert seen == sorted(seen) and seen.count(0) > 5 and seen.count(1) > 5
    last_before = moments[seen.count(0) - 1]
    curlora.amend(last_before, retire="joy", progress=False)
    assert not [*Path(last_before).glob(".curlora-*change")]


def test_a_folder_from_elsewhere_cannot_have_files_moved_out_of_it(tmp_path):
    root, outside = tmp_path / "run", tmp_path / "outside"
    (root / ".curlora-change/write/runs").mkdir(parents=True)
    (root / ".curlora-change/write/runs/file").write_text("theirs")
    outside.mkdir()
    (root / "runs").symlink_to(outside)
    with pytest.raises(curlora.InputError, match="is linked to outside"):
        finish_changes(root)
    assert not [*outside.iterdir()]


@pytest.mark.parametrize("keeps_files", [False, True])
def test_a_removed_text_leaves_the_folder_for_good(team, keeps_files):
    held_out = [("tiny slight drill", "pets"), *rows(3, 5)]
    team.month(rows(8, 0), held_out, keeps_files)
    assert "tiny slight drill" in stored_text()
    said = team.amend("--remove", write("a.csv", held_out[:1]))
    assert "Removed 0 training rows, and 1 held out" in said.out
    assert "tiny slight drill" not in stored_text()
    team.month(rows(8, 1))
    assert "tiny slight drill" not in stored_text() and held_out[1][0] in stored_text()
    assert len(pq.read_table(FOLDER / "runs/ridge-seed0/stage-2/predictions-m1.parquet")) == 9


def test_dropping_text_keeps_the_weights_and_holds_for_later_months(team):
    team.month(rows(8, 0), keeps_files=True)
    team.month([(text, "joy") for text, _ in rows(20, 1)] + rows(2, 1), keeps_files=True)
    assert "cat dog" in (FOLDER / "report.html").read_text()
    texts = [text for text, _ in rows(3, 9)]
    before = curlora.predict(FOLDER, texts), curlora.load_results(FOLDER).runs
    team.amend("--drop-text")
    assert "cat dog" not in stored_text()
    assert (curlora.predict(FOLDER, texts), curlora.load_results(FOLDER).runs) == before
    team.month(rows(8, 2))
    assert "cat dog" not in stored_text()


def test_scores_that_cannot_be_made_again_do_not_vouch_for_the_new_head(team):
    team.month(rows(8, 0), rows(8, 1), store_text=False)
    assert team.cli("gate", FOLDER, "--min-score", "m1=0.1").code == 0
    assert "m1 could not be scored again" in team.amend("--rename", "joy=pets").out
    assert team.cli("gate", FOLDER, "--min-score", "m1=0.1").code != 0
    with pytest.raises(curlora.InputError, match="needs held-out rows"):
        answers(["the cat"], coverage=0.9)


def test_reports_and_cards_show_it_and_no_export_has_a_retired_class(team):
    from sentence_transformers import SentenceTransformer

    team.month(rows(8, 0))
    team.month(rows(8, 1))
    team.amend("--rename", "pets=<b>animals", "--retire", "joy")
    for form in ("text", "markdown", "latex", "json"):
        assert "etired" in team.cli("report", FOLDER, "--format", form).out
    page = (FOLDER / "report.html").read_text()
    assert "Amendments" in page and "&lt;b&gt;animals" in page and "<b>animals" not in page
    for stage in (1, 2):
        export = curlora.export_model(FOLDER, format="merged", stage=stage)
        assert (export / "labels.json").read_text() == '["meals", "<b>animals"]'
        assert SentenceTransformer(str(export)).encode(["happy great"]).shape == (1, 2)
        assert 'Retired "joy"' in (export / "README.md").read_text()


def test_a_task_whose_classes_are_all_retired_is_no_longer_scored(team):
    team.month(rows(8, 0))
    team.month(rows(8, 1, ("size", "woe")))
    team.amend("--retire", "size", "--retire", "woe")
    team.month(rows(8, 2))
    [run] = curlora.load_results(FOLDER).runs
    assert [score is None for score in run.scores[-1]] == [False, True, False]


def test_a_watched_task_follows_a_rename(team):
    watched = {"name": "w", "head": "queue", "watch": True, "eval": write("w.csv", rows(4, 7))}
    task = {"name": "m", "head": "queue", "train": write("m.csv", rows(8, 0))}
    experiment = team.settings | {"tasks": [task, watched]}
    [before] = curlora.run(experiment, FOLDER, progress=False).runs
    curlora.amend(FOLDER, rename={"pets": "animals"}, progress=False)
    later = task | {"name": "n", "train": write("n.csv", rows(8, 1, renamed={"pets": "animals"}))}
    [now] = curlora.run(experiment | {"tasks": [task, later, watched]}, FOLDER, progress=False).runs
    assert now.scores[0][-1] == before.scores[0][-1] and now.scores[1][-1] > 0.8


@pytest.mark.parametrize("settings", [{"keep_weights": "last"}, {"store_text": False}])
def test_a_class_comes_back_where_earlier_stages_cannot_be_scored_again(team, settings):
    team.month(rows(8, 0), rows(4, 8), **settings)
    team.month(rows(8, 1), rows(4, 9), keeps_files=True)
    team.amend("--retire", "joy")
    team.amend("--rename", "joy=delight")
    team.month(rows(8, 2, renamed={"joy": "delight"}))
    assert answers(["the the the happy great happy great"], coverage=1) == ["delight"]


def test_last_months_scores_from_before_a_removal_do_not_open_the_report(team):
    team.month(rows(8, 0), keep_weights="last")
    assert team.month(rows(8, 1)).out.startswith("On the 6 held-out rows")
    assert "from before this change" in team.amend("--remove", write("a.csv", rows(2, 0))).out
    assert curlora.load_results(FOLDER).methods[0].latest_task is None


def test_an_emptied_class_takes_its_held_out_rows_along(team):
    team.month(rows(8, 0), rows(5, 9))
    team.amend("--remove", write("a.csv", [row for row in rows(8, 0) if row[1] == "joy"]))
    gold = pq.read_table(FOLDER / "runs/ridge-seed0/stage-1/predictions-m1.parquet")["gold"]
    assert gold.to_pylist() == ["pets", "meals"] * 5


def test_a_text_that_another_classifier_has_too_is_named(team):
    tasks = [{"name": n, "train": write(f"{n}.csv", rows(8, 0))} for n in ("one", "two")]
    curlora.run(team.settings | {"tasks": tasks}, FOLDER, progress=False)
    assert "Name one with --head" in team.refused("--remove", write("a.csv", rows(1, 0)))
    assert "also in two, and stay" in team.amend("--remove", "a.csv", "--head", "one").err


def test_an_export_after_an_amendment_has_a_folder_of_its_own(team):
    team.month(rows(8, 0))
    first = curlora.export_model(FOLDER, format="merged")
    team.amend("--retire", "joy")
    assert curlora.export_model(FOLDER, format="merged") != first


def test_a_missing_watched_file_does_not_keep_the_others_from_being_read(team):
    watched = {"name": "w", "head": "queue", "watch": True, "eval": write("w.csv", rows(4, 7))}
    task = {"name": "m", "head": "queue", "train": write("m.csv", rows(8, 0))}
    experiment = team.settings | {"tasks": [task, watched], "store_text": False}
    curlora.run(experiment, FOLDER, progress=False)
    Path("w.csv").unlink()
    assert curlora.amend(FOLDER, rename={"joy": "pets"}, progress=False).not_rescored == ["w"]


def test_a_month_that_was_trained_stays_in_the_experiment_after_a_late_error(team, monkeypatch):
    def fail(_):
        raise curlora.InputError("the report failed")

    team.month(rows(8, 0))
    monkeypatch.setattr("curlora.experiment.api.run.write_report", fail)
    assert team.cli("add", "tickets.yaml", write("later.csv", rows(8, 1))).code == 2
    assert "later.csv" in Path("tickets.yaml").read_text()
