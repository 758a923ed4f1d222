"""The schema, as an independent validator reads it, agrees with the loader."""

import json

import pytest
from jsonschema import Draft202012Validator

from curlora.config import load_experiment
from curlora.config.document import open_document, parse_yaml, preset_names
from curlora.config.schema import json_schema
from curlora.errors import InputError

EDITOR = Draft202012Validator(json_schema())


def test_the_printed_schema_accepts_every_preset(cli):
    schema = json.loads(cli("schema").out)
    Draft202012Validator.check_schema(schema)
    for name in preset_names():
        Draft202012Validator(schema).validate(json.loads(json.dumps(open_document(name).values)))


@pytest.mark.parametrize(
    ("settings", "is_valid"),
    [
        ("seeds: 3, methods: lora, perplexity: null, dev: 0.1", True),
        ("perplexity: [a.txt, {source: {hub: a/b, split: test}}]", True),
        ("methods: [{adapter: lora, rank: {sweep: [4, 8]}, strategy: [replay, anchor]}]", True),
        ("methods: {adapter: lora, strategy: {name: ewc, weight: {sweep: [1, 2]}}}", True),
        ("training: {epochs: {sweep: [1, 2]}}", True),
        ("tasks: [{builtin: sst2, train: {limit: 9}}]", True),
        ("tasks: {name: t, train: a.csv, text: body, labels: [a, b], holdout: 50}", True),
        ("seed: 3", False),
        ("seeds: {sweep: [1, 2]}", False),
        ("methods: [curlor]", False),
        ("training: {epochs: {sweep: [0]}}", False),
        ("training: {epochs: [1, 2]}", False),
        ("tasks: [{train: a.csv}]", False),
        ("tasks: [{name: t, train: {path: a.csv, limit: 0}}]", False),
        ("dev: 1.5", False),
    ],
)
def test_the_schema_and_the_loader_agree(settings, is_valid):
    values = {"model": "m", "tasks": ["mrpc", "rte"]} | parse_yaml(f"{{{settings}}}", "")
    assert EDITOR.is_valid(values) == is_valid
    if is_valid:
        load_experiment(values)
    else:
        with pytest.raises(InputError):
            load_experiment(values)
