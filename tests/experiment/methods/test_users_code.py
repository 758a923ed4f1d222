"""What a run's identity covers of a user's code, and how errors in that code are shown."""

import importlib
import json
import sys

import pytest

import curlora
from curlora.config.user_code.classes import UserClass
from curlora.config.user_code.files import local_imports
from curlora.config.user_code.identity import callable_identity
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


LAB = {
    "lab_method.py": """
import dataclasses, curlora, lab_tools, lab_folder.inner
from lab_tools import named

@dataclasses.dataclass
class Ours(curlora.Strategy):
    size: int = 1

    def begin(self, learner):
        from lab_lazy import late
        return 10 + named() + lab_tools.dotted() + lab_folder.inner.deep() + late() + lab_tools.RATE

    def __private(self):
        return [each for each in ()]
    # more

def metric(prediction, answers):
    return 60 + named() + lab_tools.dotted()

def unused():
    return 70
""",
    "lab_tools.py": "def named(): return 20\ndef dotted(): return 30\nRATE = 80",
    "lab_folder/inner.py": "def deep(): return 40",
    "lab_lazy.py": "def late(): return 50",
}


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Writes a method's files, with one edit. With `restart`, Python forgets what it has loaded."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("lab_")]:
            del sys.modules[name]

    def write(old="", new="", restart=False):
        for name, text in LAB.items():
            (tmp_path / name).write_text(text.replace(old, new))
        if restart:
            forget()
            importlib.invalidate_caches()
        return importlib.import_module("lab_method")

    (tmp_path / "lab_folder").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    forget()


def digests_of(module):
    return UserClass("Ours", given=module.Ours).digests()


@pytest.mark.parametrize(
    ("old", "new", "file"),
    [
        ("return 10", "return 11", "lab_method.py"),
        ("# more", "def after_stage(self, learner, tasks): ...", "lab_method.py"),
        ("return 20", "return 21", "lab_tools.py"),
        ("return 30", "return 31", "lab_tools.py"),
        ("return 40", "return 41", "inner.py"),
        ("return 50", "return 51", "lab_lazy.py"),
    ],
)
def test_code_that_was_edited_is_refused_until_it_is_loaded_again(lab, old, new, file):
    before = digests_of(lab())
    with pytest.raises(curlora.InputError, match=rf"{file} was edited after.*Restart Python"):
        digests_of(lab(old, new))
    assert digests_of(lab(old, new, restart=True)) != before


@pytest.mark.parametrize(("old", "new"), [("RATE = 80", "RATE = 81"), ("int = 1", "int = 2")])
def test_an_old_constant_does_not_run_under_the_key_of_the_new_one(lab, old, new):
    lab()
    assert digests_of(lab(old, new)) != digests_of(lab(old, new, restart=True))


def test_an_edit_elsewhere_in_the_file_needs_no_reload(lab):
    assert digests_of(lab()) == digests_of(lab("return 70", "return 71"))


def test_a_metric_that_was_edited_is_refused_too(lab):
    lab()
    with pytest.raises(curlora.InputError, match="after Python loaded `metric`"):
        callable_identity(lab("return 60", "return 61").metric)


@pytest.mark.parametrize("old", ["return 20", "return 30"])
def test_a_metric_is_known_by_what_it_uses_of_other_modules(lab, old):
    before = callable_identity(lab().metric)
    assert callable_identity(lab(restart=True).metric) == before
    assert callable_identity(lab(old, f"{old}0", restart=True).metric) != before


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
