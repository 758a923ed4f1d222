"""The committed studies, their experiment files and the pages made from them stay in step."""

import pytest

from curlora.config import load_experiment
from curlora.config.saving import task_settings
from studies.collect import REPAIRED
from studies.summarise import STUDIES, generated_files, results_of

NAMES = sorted(file.parent.name for file in STUDIES.glob("*/results.json"))


def test_the_pages_and_their_pictures_are_up_to_date():
    for path, text in generated_files().items():
        assert path.read_text(encoding="utf-8") == text, "Run `python -m studies.summarise`."


@pytest.mark.parametrize("name", NAMES)
def test_the_results_are_those_of_the_experiment_file(name):
    planned = load_experiment(STUDIES / name / "experiment.yaml").runs
    found = {run.id: run for run in results_of(name).runs if not run.id.endswith(REPAIRED)}
    assert found.keys() == {run.id for run in planned}
    for run in planned:
        assert found[run.id].status in ("done", "diverged")
        # Settings that are added later default to the old behaviour.
        assert contains(run.method.settings(), found[run.id].settings)


def test_the_study_on_gpt2_large_keeps_every_setting_of_the_paper_s_preset():
    paper = load_experiment("paper-gpt2")
    study = load_experiment(STUDIES / "paper-gpt2-large/experiment.yaml")
    assert study.model == paper.model
    assert study.texts == paper.texts
    assert list(map(task_settings, study.tasks)) == list(map(task_settings, paper.tasks))
    originals = {method.name: method.settings() for method in paper.methods}
    for method in study.methods:
        assert method.settings() == originals[method.name]


def contains(larger, smaller):
    if not isinstance(smaller, dict):
        return larger == smaller
    return all(contains(larger[key], value) for key, value in smaller.items())
