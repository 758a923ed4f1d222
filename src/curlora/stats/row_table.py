"""Put every stored prediction into one data frame."""

from typing import Any

import pandas as pd

from curlora.stats.paired import Trajectory
from curlora.store.manifest import Records

_COLUMNS = ("method", "seed", "order", "stage", "trained", "task", "example", "text")


def row_table(records: Records) -> pd.DataFrame:
    """Return a data frame of all stored predictions, with one row per run, stage and example.

    The columns are `_COLUMNS`, then gold, prediction and score. Further measures, the example's
    group and the class probabilities follow where they were stored.
    """
    parts = []
    for record in records.runs:
        run = Trajectory(records.manifest, record)
        info = record.info
        for stage, evaluation in enumerate(run.evaluations):
            trained = run.stage_name(stage) if stage else None
            for task, rows in evaluation.predictions.items():
                texts = list(map(records.inputs.get(task, {}).get, rows.examples))
                values = (
                    info.method,
                    info.seed,
                    info.order,
                    stage,
                    trained,
                    task,
                    rows.examples,
                    texts,
                )
                columns: dict[str, Any] = dict(zip(_COLUMNS, values, strict=True))
                columns |= {"gold": rows.gold, "prediction": rows.predictions, "score": rows.scores}
                columns |= rows.measures
                if rows.groups:
                    columns["group"] = rows.groups
                if rows.classes and rows.probabilities is not None:
                    names = (f"p({name})" for name in rows.classes)
                    columns |= dict(zip(names, rows.probabilities.T, strict=True))
                parts.append(pd.DataFrame(columns))
    if not parts:
        parts.append(pd.DataFrame(columns=[*_COLUMNS, "gold", "prediction", "score"]))
    return pd.concat(parts, ignore_index=True)
