"""What a run's identity covers of a user's code, and how errors in that code are shown."""

import json
import sys

import pytest

import curlora
from curlora.config.user_code.classes import UserClass
from curlora.config.user_code.files import local_imports
from curlora.experiment.runner.trained import StageTraining
from tests.support import records, run

PULL = """
import curlora
IMPORT

class Pull(curlora.Strategy):
    def losses(self, learner, batch):
        LAZY
        return {"pull": 0 * batch.hidden.sum() + weight}
"""


@pytest.fixture
def pull(experiment, tmp_path):
    """Writes a strategy whose loss is a number from an imported file."""

    def write(imported="from helper import weight", lazy=""):
        (tmp_path / "pull.py").write_text(PULL.replace("IMPORT", imported).replace("LAZY", lazy))
        (tmp_path / "helper.py").write_text("from lab.numbers import weight")
        (tmp_path / "lab").mkdir(exist_ok=True)
        (tmp_path / "lab/numbers.py").write_text("from .inner import weight")
        (tmp_path / "lab/inner.py").write_text("weight = 1")
        experiment["methods"] = [{"adapter": "lora", "strategy": f"{tmp_path}/pull.py:Pull"}]
        return experiment

    return write


def logged(folder):
    stages = [stage for found in records(folder).values() for stage in found.stages]
    return {value for stage in stages for value in stage.steps.get("pull", ())}


@pytest.mark.parametrize("where", [{}, {"imported": "", "lazy": "from helper import weight"}])
def test_an_edit_to_an_imported_file_makes_results_stale(pull, tmp_path, trained_stages, where):
    experiment, out = pull(**where), tmp_path / "out"
    run(experiment, out)
    (tmp_path / "unrelated.py").write_text("weight = 3")
    run(experiment, out)
    assert (logged(out), len(trained_stages)) == ({1}, 2)
    (tmp_path / "lab/inner.py").write_text("weight = 2")  # of the same size, perhaps in one second
    with pytest.raises(curlora.InputError, match=r"imported code.*--overwrite"):
        run(experiment, out)
    run(experiment, out, overwrite=True)
    assert logged(out) == {2}


def test_each_method_gets_its_own_helper_and_the_present_shared_module(
    experiment, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    experiment["methods"] = []
    for number in (1, 2):
        folder = tmp_path / f"v{number}"
        folder.mkdir()
        lazy = "import helper; weight = helper.weight + common_lab.extra"
        code = PULL.replace("IMPORT", "import common_lab").replace("LAZY", lazy)
        (folder / "pull.py").write_text(code)
        (folder / "helper.py").write_text(f"weight = {number}")
        method = {"name": folder.name, "adapter": "lora", "strategy": f"{folder}/pull.py:Pull"}
        experiment["methods"].append(method)
    for extra in (10, 20):
        (tmp_path / "common_lab.py").write_text(f"extra = {extra}")
        run(experiment, tmp_path / "out", overwrite=True)
        assert logged(tmp_path / "out") == {extra + 1, extra + 2}


@pytest.mark.parametrize("where", [{}, {"imported": "", "lazy": "from helper import weight"}])
def test_an_edit_during_an_experiment_reaches_none_of_its_runs(pull, tmp_path, monkeypatch, where):
    experiment = pull(**where) | {"seeds": [0, 1]}
    original = StageTraining.run

    def editing(*arguments):
        (tmp_path / "lab/inner.py").write_text("weight = 2")
        original(*arguments)

    monkeypatch.setattr(StageTraining, "run", editing)
    run(experiment, tmp_path / "out")
    assert logged(tmp_path / "out") == {1}


def test_a_folder_whose_keys_lack_the_imports_resumes_until_they_change(
    pull, tmp_path, monkeypatch, trained_stages
):
    experiment, out = pull(), tmp_path / "out"
    with monkeypatch.context() as patch:  # as in 89ee8d9
        patch.setattr("curlora.config.user_code.classes.imported_code", lambda _: [])
        run(experiment, out)
    run(experiment, out)
    run(experiment, out)
    assert len(trained_stages) == 2
    (tmp_path / "lab/inner.py").write_text("weight = 2")
    with pytest.raises(curlora.InputError, match="imported code"):
        run(experiment, out)


def test_libraries_are_not_local_even_beside_a_folder_of_their_name(tmp_path):
    (tmp_path / "datasets").mkdir()
    (tmp_path / "a.py").write_text("import os.path, numpy, datasets, missing, b\nfrom . import c")
    (tmp_path / "b.py").write_text("import a")
    assert local_imports(tmp_path / "a.py") == {"a": tmp_path / "a.py", "b": tmp_path / "b.py"}


SCRIPT = """
import argparse, torch, curlora, lab_module
SCALE, LOG = 1, []
seed, SIZE = 40, 50
args = argparse.Namespace(rate=60, out=70)

@torch.no_grad()
def helper():
    return Inner().value() + 10

class Inner:
    def value(self):
        return SCALE + lab_module.number + 20

def unused():
    return 30

class Ours(curlora.Strategy):
    size = SIZE

    def begin(self, learner):
        LOG.append(helper() + learner.seed + args.rate)
"""


@pytest.mark.parametrize(
    ("old", "new", "is_stale"),
    [
        ("+ 10", "+ 100", True),
        ("+ 20", "+ 200", True),
        ("= 1, []", "= 100, []", True),
        ("number = 1", "number = 100", True),
        ("return 30", "return 300", False),
        ("[]", "[1]", False),
        ("40, 50", "400, 50", False),
        ("40, 50", "40, 500", True),
        ("rate=60", "rate=600", True),
        ("out=70", "out=700", False),
    ],
)
def test_a_class_from_python_is_known_by_what_it_uses(tmp_path, monkeypatch, old, new, is_stale):
    digests = []
    for name, edit in (("before", (old, old)), ("after", (old, new))):
        (tmp_path / name).mkdir()
        (tmp_path / name / "script.py").write_text(SCRIPT.replace(*edit))
        (tmp_path / name / "lab_module.py").write_text("number = 1".replace(*edit))
        monkeypatch.syspath_prepend(tmp_path / name)
        digests.append(UserClass("Ours", given=__import__("script").Ours).digests())
        del sys.modules["script"], sys.modules["lab_module"]
    assert (digests[0] != digests[1]) == is_stale


def test_an_error_in_training_shows_the_users_frames(pull, experiment_file, tmp_path, cli):
    file = experiment_file(pull("import helper", "weight = helper.fail(batch.task.name)"))
    (tmp_path / "helper.py").write_text("def fail(name):\n    return {'mood': 0}[name]")
    checked, ran = cli("check", file), cli("run", file, "--out", tmp_path / "out")
    assert (checked.code, ran.code) == (2, 1)
    for outcome in (checked, ran):
        assert "weight = helper.fail(batch.task.name)" in outcome.err
        assert "helper.py, line 2: KeyError: 'thing'" in outcome.err
        assert "trainer.py" not in outcome.err


def test_check_says_that_a_loss_has_no_gradient(pull, experiment_file, cli):
    file = experiment_file(pull(lazy="return {'idle': batch.hidden.sum().detach()}"))
    notices = json.loads(cli("check", file, "--json").out)["notices"]
    assert "lora-16+Pull: its loss `idle` has no gradient, so it is only logged." in notices


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("return batch.hidden.sum()", "a dict of scalar tensors"),
        ("self.state['n'] = 1", "only tensors"),
    ],
)
def test_check_refuses_what_a_run_could_not_use(pull, experiment_file, cli, line, message):
    outcome = cli("check", experiment_file(pull(lazy=line)))
    assert outcome.code == 2
    assert message in outcome.err


def test_a_hook_with_other_arguments_is_named(experiment, tmp_path):
    class Short(curlora.Strategy):
        def losses(self, batch): ...

    experiment["methods"] = [{"adapter": "lora", "strategy": Short}]
    with pytest.raises(
        curlora.InputError, match=r"Short.losses must take \(self, learner, batch\)"
    ):
        run(experiment, tmp_path / "out")


def test_a_set_of_names_is_known_whatever_its_order():
    def digests(names):
        return UserClass("Ours", given=type("Ours", (), {"names": names})).digests()

    assert list(frozenset([0, 8])) != list(frozenset([8, 0]))
    assert digests(frozenset([0, 8])) == digests(frozenset([8, 0])) != digests(frozenset([8]))
