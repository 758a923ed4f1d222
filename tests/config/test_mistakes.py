import re

import pytest

from curlora.config import load_experiment
from curlora.config.overrides import parse_assignments
from curlora.errors import InputError

START = "model: m\ntasks: [mrpc]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START + "seed: 1", 'line 3: `seed`: unknown key. Did you mean "seeds"?'),
        (
            START + "training:\n  epoch: 1",
            'line 4: `training.epoch`: unknown key. Did you mean "ep',
        ),
        (START + "training: {epochs: 0}", "should be greater than or equal to 1, but is 0"),
        (START + "training: {epochs: true}", "should be an integer, but is True"),
        (START + "training: {learning_rate: .nan}", "finite"),
        (START + "training: {schedule: cosin}", 'Did you mean "cosine"?'),
        (START + "methods:\n- lora\n- curlor", 'line 5: `methods.curlor.adapter`: "curlor" is not'),
        (START + "methods: [{adapter: lora, rank: [4, 8]}]", "write `{sweep: [...]}`"),
        (START + "methods: [{adapter: lora, rank: {sweep: [4, -8]}}]", "but is -8"),
        (START + "methods: [{adapter: frozen, rank: 4}]", "has no effect on `frozen`"),
        (START + "methods: [{adapter: frozen, learning_rate: 1e-3}]", "no effect on `frozen`"),
        (START + "methods: [{adapter: lora, sampling: norm}]", "has no effect on `lora`"),
        (START + "methods: [{adapter: peft, target_modules: [q]}]", "setting in `config`"),
        (START + "methods: [lora, lora]", 'a second method called "lora-16"'),
        (START + "training: {schedule: constant, warmup_steps: 5}", "the schedule is `constant`"),
        (START + "training: {padding_side: left}", "never sees padding"),
        ("model: m\ntasks: [{name: sst2, watch: true, training: {epochs: 1}}]", "only watched"),
        ("model: m\ntasks: [{name: squad, training: {head_bias: true}}]", "squad has no head"),
        (START + "seeds: [1, 1]", "twice"),
        (START + "seeds: {sweep: [1, 2]}", "only a method's settings and training settings"),
        (START + "perplexity: {window: 8, stride: 9}", "would skip tokens"),
        (START + "model: n", "duplicate key"),
        (START + "training: {epochs: 1", "not valid YAML"),
        ("model: m\ntasks: [mrcp]", 'line 2: `tasks.mrcp`: "mrcp" is not a built-in task. Did you'),
        ("model: m\ntasks: []", "at least 1"),
        ("tasks: [mrpc]", "`model`: is missing"),
        ("- a", "an experiment is a mapping"),
        (
            "model: m\ntasks: [{name: mrpc, training: {epochs: 1}}]\n"
            "methods: [{adapter: lora, epochs: 2}]",
            "every task sets its own",
        ),
    ],
)
def test_a_mistake_is_named_and_placed(tmp_path, text, message):
    path = tmp_path / "mine.yaml"
    path.write_text(text)
    with pytest.raises(InputError, match=rf"mine\.yaml.*{re.escape(message)}"):
        load_experiment(path)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("training.epoch=1", '--set training.epoch: .*Did you mean "epochs"'),
        ("tasks.mrcp.training.epochs=1", 'Did you mean "mrpc"'),
        ("training.epochs", "key=value"),
        ("training.epochs.x=1", "single value"),
        ("trainin.epochs=1", 'Did you mean "training"'),
    ],
)
def test_a_mistake_on_the_command_line(assignment, message):
    with pytest.raises(InputError, match=message):
        load_experiment("quick", overrides=parse_assignments([assignment]))


def test_yaml_is_version_1_2(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("model: m\ntasks: [{name: no, builtin: sst2}]\ntraining: {learning_rate: 1e-3}")
    assert load_experiment(path).methods[-1].training["no"].learning_rate == 0.001


def test_the_command_line_may_switch_off_what_a_preset_sets():
    experiment = load_experiment("paper-gpt2", overrides={"training.schedule": "constant"})
    assert "warmup_steps" not in experiment.methods[1].training_settings("mrpc")
