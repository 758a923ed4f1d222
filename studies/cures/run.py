"""Run the study: `python -m studies.cures.run --data-dir DIR`, from the repository's root.

It skips what outcomes.json has already, so it can be stopped at any time. On seed 0 of a task, each
remedy is tried with all its settings, and the later seeds get the best of them. That choice is made
on the audit itself, which favours the other remedies: `repair` and `protect` have their defaults.
"""

import argparse
import json
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from studies.cures import afterwards, training
from studies.cures.audit import Audit, load_base
from studies.cures.outcomes import (
    FROM_CORDA,
    LOWER_WEIGHT,
    OLD_REPAIR,
    PLAIN,
    Outcome,
    add_outcome,
    best_setting,
    read_outcomes,
)
from studies.cures.tasks import TASKS, TUNING
from studies.cures.training import Run

_SEEDS = (0, 1, 2)


class Remedy(NamedTuple):
    """A remedy, and how the study tries it.

    Args:
        apply: Returns a run's model, given a value of the remedy's main setting.
        settings: The values that are tried.
        verdict: Returns the status that `diff` gives the model.
        tasks: The tasks that it is tried on.
    """

    apply: Callable[[Run, float], Any]
    settings: Sequence[float] = (1,)
    verdict: Callable[[Run, Any], str] | None = None
    tasks: Collection[str] = tuple(TASKS)


REMEDIES = {
    "repair": Remedy(afterwards.repaired, verdict=afterwards.repair_verdict),
    "protect": Remedy(training.protected, verdict=afterwards.verdict),
    LOWER_WEIGHT: Remedy(training.protected, (0.3, 0.1, 0.03), tasks=["facts"]),
    FROM_CORDA: Remedy(training.protected_corda, (0.1, 0.03), tasks=["people"]),
    "scaled update": Remedy(afterwards.scaled, (0.7, 0.5, 0.3)),
    "mixed-in chats": Remedy(training.mixed, (0.1, 0.3, 1)),
    "mixed-in own answers": Remedy(training.mixed_with_own_answers, (0.1, 0.3, 1)),
    "lower rate": Remedy(training.plain, (0.5, 0.2, 0.1)),
    "MLP only": Remedy(training.mlp_only, (1, 0.5, 0.2)),
    "intruder dimensions": Remedy(afterwards.without_intruders, (10, 200, 1000)),
    "TRL distillation": Remedy(afterwards.distilled, (4, 12, 36)),
    "OSF": Remedy(training.osf, (0.03, 0.01, 0.003)),
    "CorDA": Remedy(training.corda, (0.1, 0.03, 0.01)),
    "SDFT": Remedy(training.sdft, (1, 0.3, 0.1)),
    OLD_REPAIR: Remedy(afterwards.repaired_by_old_release),
}


def settings_left(run: Run, name: str) -> list[float]:
    """Return the settings of a remedy that a run still lacks."""
    done = [each for each in read_outcomes() if (each.task, each.remedy) == (run.name, name)]
    searched = [each for each in done if each.seed == 0]
    wanted = REMEDIES[name].settings
    if run.seed and len(wanted) > 1:
        wanted = [best_setting(searched)] if len(searched) == len(wanted) else []
    have = {each.setting for each in done if each.seed == run.seed}
    return [setting for setting in wanted if setting not in have]


def plain_outcome(run: Run, audit: Audit) -> Outcome:
    """Train and audit the run's plain fine-tune, unless its folder has that already."""
    file = run.folder / "plain.json"
    if not file.exists():
        run.write_files()
        start = time.perf_counter()
        model = training.plain(run)
        seconds = time.perf_counter() - start
        model.save_pretrained(run.plain)
        found, _ = audit.of(model)
        outcome = Outcome(
            task=run.name,
            seed=run.seed,
            remedy=PLAIN,
            setting=1,
            audit=found,
            seconds=seconds,
            plain_seconds=seconds,
            plain_score=found.score,
            base_score=audit.score(load_base(run.task.model)),
        )
        file.write_text(outcome.model_dump_json(), encoding="utf-8")
    return Outcome.model_validate_json(file.read_bytes())


def outcomes_of(run: Run, name: str, audit: Audit) -> Iterator[Outcome]:
    """Yield a run's missing outcomes of one remedy. The replies are left in the run's folder."""
    remedy = REMEDIES[name]
    for setting in settings_left(run, name):
        plain = plain_outcome(run, audit)
        if not any(each.task == run.name and each.seed == run.seed for each in read_outcomes()):
            yield plain
        start = time.perf_counter()
        model = remedy.apply(run, setting)
        seconds = time.perf_counter() - start
        found, replies = audit.of(model)
        file = run.folder / f"{name} {setting}.json"
        file.write_text(json.dumps(replies, indent=1), encoding="utf-8")
        verdict = remedy.verdict(run, model) if remedy.verdict else None
        figures = {"audit": found, "seconds": seconds, "verdict": verdict}
        yield plain.model_copy(update={"remedy": name, "setting": setting, **figures})


def main() -> None:
    """Run what the command line asks for: by default, everything that is left."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="the public data sets")
    parser.add_argument("--out", type=Path, default=Path("runs/cures"), help="for the models")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--remedies", nargs="+", choices=REMEDIES, default=REMEDIES)
    parser.add_argument("--seeds", nargs="+", type=int, choices=_SEEDS, default=_SEEDS)
    arguments = parser.parse_args()
    for task in arguments.tasks:
        audit = Audit(task, arguments.data_dir)
        seeds = [seed for seed in arguments.seeds if seed == 0 or task not in TUNING]
        remedies = [name for name in arguments.remedies if task in REMEDIES[name].tasks]
        for seed, name in product(seeds, remedies):
            run = Run(task, seed, arguments.data_dir, arguments.out.resolve() / f"{task}-{seed}")
            for outcome in outcomes_of(run, name, audit):
                add_outcome(outcome)
                print(outcome.model_dump_json(), flush=True)


if __name__ == "__main__":
    main()
