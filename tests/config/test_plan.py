import pytest

from curlora.config import load_experiment
from curlora.config.overrides import parse_assignments
from curlora.errors import InputError

BASE = {"model": "m", "tasks": ["mrpc", "sst2"]}


def names(entries, **options):
    return [m.name for m in load_experiment(BASE | {"methods": entries}, **options).methods]


def column(experiment, setting, method=-1):
    return [getattr(training, setting) for training in experiment.methods[method].training.values()]


@pytest.mark.parametrize(
    ("preset", "limits", "epochs", "schedules", "batch"),
    [
        ("quick", [1000, 1000, None], [3, 3, 3], ["cosine"] * 3, 16),
        ("standard", [None, 5000, None], [3, 5, 5], ["cosine", "constant", "constant"], 32),
        ("paper-gpt2", [None, 5024, None], [3, 3, 5], ["cosine", "cosine", "constant"], 32),
        ("paper-mistral", [1000, 1000, None], [3, 3, 3], ["cosine"] * 3, 8),
    ],
)
def test_presets(preset, limits, epochs, schedules, batch):
    experiment = load_experiment(preset)
    assert [task.train.limit for task in experiment.tasks if not task.watch] == limits
    assert column(experiment, "epochs")[:3] == epochs
    assert column(experiment, "schedule")[:3] == schedules
    assert column(experiment, "batch_size")[:3] == [batch] * 3
    tweets = experiment.tasks[2]
    assert (tweets.train.split, tweets.eval.split) == ("test", "train")


def test_methods_are_called_by_adapter_and_rank_then_by_what_differs():
    rates = {"adapter": "curlora", "rank": {"sweep": [8, 16]}, "learning_rate": 1e-3}
    assert names(["frozen", rates]) == ["frozen", "curlora-8", "curlora-16"]
    assert names(["lora", {"adapter": "lora", "alpha": 2}]) == ["lora-16", "lora-16 alpha=2"]
    named = {"name": "mine", "adapter": "lora", "learning_rate": {"sweep": [1e-3, 1e-4]}}
    assert names([named]) == ["mine lr=0.001", "mine lr=0.0001"]


def test_a_shared_sweep_does_not_repeat_a_method_that_it_leaves_alone():
    sweep = {"training.learning_rate": {"sweep": [0.1, 0.2]}}
    assert names(["frozen", "lora"], overrides=sweep) == [
        "frozen",
        "lora-16 lr=0.1",
        "lora-16 lr=0.2",
    ]


def test_method_flags_pick_or_add():
    experiment = load_experiment("paper-gpt2", methods=["lora-16", "curlora-4"], seeds=[3, 4])
    assert [run.id for run in experiment.runs] == [
        "lora-16-seed3",
        "curlora-4-seed3",
        "lora-16-seed4",
        "curlora-4-seed4",
    ]
    assert experiment.methods[1].options["smoothing"] == 0.001
    assert len(load_experiment("paper-gpt2", methods=["lora"]).methods) == 3
    with pytest.raises(InputError, match='Did you mean "lora"'):
        load_experiment("quick", methods=["lorra"])


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        ([], [7, 5, 5]),
        (["training.epochs=1"], [1, 1, 1]),
        (["training={epochs: 1}"], [1, 1, 1]),
        (["tasks.sst2.training.epochs=2", "training.epochs=1"], [1, 2, 1]),
        (["methods.lora.epochs=4"], [4, 4, 4]),
        (["methods.lora-16.epochs=4", "tasks.mrpc.training.epochs=2"], [2, 4, 4]),
    ],
)
def test_command_line_beats_task_beats_method_beats_training(assignments, expected):
    values = {
        "model": "m",
        "training": {"epochs": 9},
        "methods": ["frozen", {"adapter": "lora", "epochs": 5}],
        "tasks": [{"name": "mrpc", "training": {"epochs": 7}}, "sst2", "sentiment140"],
    }
    experiment = load_experiment(values, overrides=parse_assignments(assignments))
    assert column(experiment, "epochs") == expected


def test_run_ids_differ_on_file_systems_that_ignore_case():
    methods = [{"name": name, "adapter": "lora"} for name in ("a", "A", "../a", "a/")]
    ids = [run.id.lower() for run in load_experiment(BASE | {"methods": methods}).runs]
    assert len(set(ids)) == 4
    assert not any("/" in run_id for run_id in ids)


def test_strategies_and_their_sweeps_are_in_the_name():
    replay = {
        "adapter": "lora",
        "strategy": [{"name": "replay", "size": {"sweep": [8, 16]}}, "anchor"],
    }
    assert names([replay]) == [f"lora-16+replay+anchor replay.size={size}" for size in (8, 16)]
    either = {"adapter": "full", "strategy": {"sweep": ["sequential", "ewc"]}}
    assert names([either]) == ["full", "full+ewc"]
    assert names([{"adapter": "peft", "config": {"peft_type": "VERA", "r": 8}}]) == ["vera"]
    assert names(["lora"], methods=["curlora-8+replay"]) == ["curlora-8+replay"]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"adapter": "lora", "strategy": ["joint", "replay"]}, "has no earlier task"),
        ({"adapter": "lora", "strategy": ["isolated", "ewc"]}, "no task can harm another"),
        ({"adapter": "curlora", "strategy": "orthogonal"}, "Use `adapter: lora`"),
        ({"adapter": "frozen", "strategy": "anchor"}, "never changes the model"),
        ({"adapter": "frozen", "strategy": "ewc"}, "unless tasks share a head"),
        ({"adapter": "lora", "strategy": "repaly"}, 'Did you mean "replay"'),
        ({"adapter": "lora", "strategy": {"name": "replay", "sise": 3}}, 'Did you mean "size"'),
        ({"adapter": "lora", "strategy": "gone.py:Ours"}, "there is no file gone.py"),
        ({"adapter": "peft"}, "needs a `peft_type`"),
    ],
)
def test_a_method_with_no_meaning_is_refused(method, message):
    with pytest.raises(InputError, match=message):
        names([method])


def test_orders():
    def orders(value):
        values = {"model": "m", "tasks": ["mrpc", "sst2", "rte"], "orders": value}
        return load_experiment(values).orders

    assert len(set(orders("all"))) == 6
    assert len(set(orders(4))) == 4
    assert orders(4)[0] == orders("all")[0] == ("mrpc", "sst2", "rte")
    assert orders([["rte", "sst2", "mrpc"]]) == [("rte", "sst2", "mrpc")]
    for wrong, message in ((7, "only 6"), ([["rte"]], "each trained task once"), ("al", "all")):
        with pytest.raises(InputError, match=message):
            orders(wrong)


def test_paths_given_to_a_preset_are_those_of_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ours.py").touch()
    (tmp_path / "wikitext2").mkdir()
    changes = {"methods.lora.strategy": "ours.py:Ours", "tasks.reviews.eval": "ours.csv"}
    demo = load_experiment("demo", methods=["lora"], overrides=changes)
    assert demo.methods[0].strategies[0].code.file.absolute() == tmp_path / "ours.py"
    assert demo.tasks[1].eval.path.absolute() == tmp_path / "ours.csv"
    assert demo.tasks[1].train.path.is_file()
    assert load_experiment("quick").texts[0].source.builtin == "wikitext2"
    with pytest.raises(InputError, match=r"no file theirs\.py\..* the working folder"):
        load_experiment("demo", overrides={"methods.lora.strategy": "theirs.py:Ours"})


def test_a_setting_of_perplexity_goes_to_the_first_of_several_texts():
    experiment = load_experiment("paper-gpt2", overrides={"perplexity.max_tokens": 100})
    assert [text.max_tokens for text in experiment.texts] == [100, 32768]
