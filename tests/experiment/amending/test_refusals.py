"""What cannot be amended exactly is refused with its reason, and nothing is changed."""

import json
from pathlib import Path

import pytest

import curlora
from curlora.experiment.runner.session import Session
from tests.experiment.amending.months import FOLDER, RIDGE, answers, rows, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

LORA = {"adapter": "lora", "rank": 2, "strategy": "replay"}


def test_wrong_options_are_named(team):
    team.month(rows(8, 0))
    team.amend("--retire", "joy")
    for options, message in [
        ([], "Say what to amend"),
        (["--rename", "pets"], "write it as OLD=NEW"),
        (["--rename", "pest=x"], 'Did you mean "pets"'),
        (["--rename", "pets= "], "needs a new name"),
        (["--rename", "pets=a", "--rename", "pets=b"], "is renamed twice"),
        (["--rename", "pets=meals", "--rename", "meals=b"], "the order would matter"),
        (["--rename", "pets=joy"], '"joy" is retired'),
        (["--rename", "pets=meals"], "fewer than two classes"),
        (["--retire", "pets"], "fewer than two classes"),
        (["--retire", "joy"], "is retired already"),
        (["--retire", "pets", "--head", "other"], 'there is no "other"'),
        (["--remove", "missing.csv"], "missing.csv"),
        (["--other-labels", "--drop-text"], "no effect without --remove"),
        (["--drop-text", "--out", "elsewhere"], "is the run folder"),
    ]:
        assert message in team.refused(*options)
    assert "has no run folder" in team.cli("amend", "other.yaml", "--drop-text").err


def test_rows_that_were_never_learned_are_refused_by_line(team):
    first = rows(8, 0)
    team.month(first)
    file = write("wrong.csv", [first[9], ("never seen", "pets"), (first[10][0], "joy")])
    error = team.refused("--remove", file, "--rename", "pets=animals")
    assert "line 2" not in error and "wrong.csv, line 3: was never learned" in error
    assert "line 4: has the label" in error and 'not "joy"' in error
    team.amend("--remove", write("right.csv", [first[9]]))
    assert "has been removed already" in team.refused("--remove", "right.csv")


def test_a_label_column_of_another_name_is_not_passed_over(team):
    team.month(rows(8, 0))
    assert '"label"' in team.refused("--remove", write("a.csv", rows(1, 0), ("text", "queue")))


def test_a_text_that_the_model_reads_otherwise_is_not_subtracted(team):
    team.month(rows(8, 0))
    text, label = rows(8, 0)[10]
    assert "line 2: was learned with other capitals" in team.refused(
        "--remove", write("a.csv", [(text.upper(), label)])
    )


def test_trained_heads_can_be_renamed_and_retired_and_go_on(team, trained_stages):
    team.month(rows(8, 0), methods=[LORA, "probe"], training={"epochs": 1, "max_length": 32})
    texts = [text for text, _ in rows(3, 9)]
    before = curlora.predict(FOLDER, texts)
    team.amend("--rename", "pets=a=b", "--retire", "joy")
    for was, now in zip(before, curlora.predict(FOLDER, texts), strict=True):
        share = was.probabilities["pets"] / (1 - was.probabilities["joy"])
        assert now.probabilities == pytest.approx({"a=b": share, "meals": 1 - share}, abs=1e-5)
    team.amend("--rename", "a=b=animals")
    team.month(rows(8, 1, renamed={"pets": "animals"}))
    assert len(trained_stages) == 4
    assert curlora.predict(FOLDER, texts)[0].probabilities.keys() == {"animals", "meals"}
    assert "cannot merge classes exactly" in team.refused("--rename", "joy=meals")
    assert "cannot take rows out exactly" in team.refused("--remove", write("a.csv", rows(1, 0)))


def test_other_methods_are_deleted_only_if_that_is_asked_for(team):
    team.month(rows(8, 0), methods=[RIDGE, "frozen"])
    assert "use --overwrite" in team.refused("--rename", "joy=pets")
    assert "Deleted the runs of frozen" in team.amend("--rename", "joy=pets", "--overwrite").err
    assert [run.method for run in curlora.load_results(FOLDER).runs] == ["ridge"]
    assert not [*FOLDER.glob("runs/frozen*/**/*.*")]
    assert set(answers([text for text, _ in rows(3, 9)])) == {"pets", "meals"}


def test_a_command_that_began_before_an_amendment_does_not_undo_it(team, monkeypatch):
    team.month(rows(8, 0))
    load = Session._load_resources

    def amend_meanwhile(*arguments):
        curlora.amend(FOLDER, retire="joy", progress=False)
        return load(*arguments)

    monkeypatch.setattr(Session, "_load_resources", amend_meanwhile)
    assert "was amended just now" in team.cli("run", "tickets.yaml").err
    assert json.loads(Path(FOLDER, "manifest.json").read_text())["amendments"][0]["retired"]


def test_a_run_that_starts_from_a_stage_lacks_its_retired_classes(team):
    team.month(rows(8, 0), methods=[{"adapter": "lora", "rank": 2}])
    team.amend("--retire", "joy")
    [stage] = FOLDER.glob("runs/*/stage-1")
    task = {"name": "n", "head": "queue", "train": write("n.csv", rows(8, 1, ("pets", "meals")))}
    methods = [{"adapter": "lora", "start_from": str(stage)}]
    curlora.run(team.settings | {"methods": methods, "tasks": [task]}, "next", progress=False)
    assert curlora.predict("next", ["a cat"])[0].probabilities.keys() == {"pets", "meals"}
