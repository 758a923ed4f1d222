"""A team that trains a classifier month by month, and deletes each month's files after use."""

import csv
import json
import random
from pathlib import Path

import torch

import curlora
from curlora.checkpoints.snapshots import Snapshot
from tests.support import FILLER, run

FOLDER = Path("runs/tickets")
RIDGE = {"adapter": "ridge", "features": 48}
CUES = {"pets": "cat dog", "meals": "bread soup", "joy": "happy great", "size": "huge vast"}
CUES |= {"woe": "sad awful"}


def rows(count, seed, names=("pets", "meals", "joy"), renamed=None):
    """Return `count` rows of each class, as (text, label)."""
    draw = random.Random(seed)
    return [
        (
            " ".join([*draw.choices(FILLER, k=5), CUES[name], CUES[name]]),
            (renamed or {}).get(name, name),
        )
        for _ in range(count)
        for name in names
    ]


def write(name, some, header=("text", "label")):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *some])
    return name


def head(folder=FOLDER, stage=None):
    """Return a stored ridge head's weights and bias, by class."""
    stages = Path(folder).glob(f"runs/ridge*/stage-{stage or '*'}/weights.safetensors")
    [found] = (
        Snapshot.read(max(stages, key=lambda file: int(file.parent.name[6:]))).heads().values()
    )
    return dict(zip(found.classes, torch.cat([found.weight, found.bias[:, None]], 1), strict=True))


def contents(folder=FOLDER):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file: file.read_bytes() for file in files if file.suffix != ".lock"}


def answers(texts, **options):
    return [row.prediction for row in curlora.predict(FOLDER, texts, **options)]


class Team:
    def __init__(self, encoder, cli):
        self.cli, self.months = cli, 0
        self.settings = {"model": str(encoder), "methods": [RIDGE], "perplexity": None}
        self.settings["training"] = {"max_length": 32}

    def month(self, train, test=None, keeps_files=False, **settings):
        """Run the first month or add a later one, and return what was said."""
        self.months += 1
        name = f"m{self.months}"
        files = [write(f"{name}-train.csv", train), write(f"{name}-test.csv", test or train[:6])]
        if self.months == 1:
            task = {"name": name, "head": "queue", "train": files[0], "eval": files[1]}
            Path("tickets.yaml").write_text(
                json.dumps(self.settings | settings | {"tasks": [task]})
            )
            outcome = self.cli("run", "tickets.yaml")
        else:
            outcome = self.cli("add", "tickets.yaml", *files)
        assert outcome.code == 0, outcome.err
        for file in () if keeps_files else files:
            Path(file).unlink()
        return outcome

    def amend(self, *options):
        outcome = self.cli("amend", FOLDER, *options)
        assert outcome.code == 0, outcome.err
        return outcome

    def refused(self, *options):
        """Return the error of an amendment that must leave the folder as it was."""
        before = contents()
        outcome = self.cli("amend", FOLDER, *options)
        assert outcome.code == 2 and contents() == before
        return outcome.err

    def assert_head_is_that_of(self, corrected, stage=None):
        """Compare the head with one that is trained on the corrected rows at once."""
        out = f"at-once-{len([*Path().glob('at-once-*')])}"
        file = write(f"{out}.csv", corrected)
        task = {"name": "all", "head": "queue", "train": file, "eval": file}
        run(self.settings | {"tasks": [task]}, out)
        torch.testing.assert_close(head(stage=stage), head(out), rtol=1e-3, atol=1e-3)
