"""Correct the first release's text scores where the weights behind them were not kept."""

from curlora.data.inputs import Inputs
from curlora.runner.keys import revised_key
from curlora.store.files import as_predictions, read_table, stored_key, write_predictions
from curlora.store.folder import StageFolder
from curlora.store.types import EvalItem
from curlora.tasks.metrics import score_texts


def rescore_stored_answers(inputs: Inputs, stage: StageFolder, item: EvalItem) -> str | None:
    """Store an evaluation under its revised key, scoring its answers again if they were stored.

    Args:
        inputs: The experiment's tasks.
        stage: A stage without weights.
        item: An evaluation that the stage lacks under its current key.
    Returns:
        What was done, for the user; or None if no stored file differs in its scoring alone.
    """
    path = stage.evaluation_file(item)
    table = read_table(path, None)
    if table is None or revised_key(stored_key(table)) != item.key:
        return None
    data, rows = inputs.tasks[item.name], as_predictions(table)
    split = data.dev if data.dev and item.kind == "dev" else data.eval
    can_rescore = data.task.writes_answers and any(rows.gold)
    if can_rescore:
        rows = score_texts(data.task, split.examples, rows)
    write_predictions(path, rows, item.key)
    if can_rescore:
        return f"the stored answers to {item.name} were scored again"
    return f"{item.name} keeps the scores that an earlier version gave it"
