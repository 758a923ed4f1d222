"""Give each public benchmark's rows the prompts that lm-evaluation-harness gives them."""

from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

from curlora.data.tables import Table
from curlora.errors import InputError

_Row = dict[str, Any]
_SHOTS, _SHOT_SEED = 5, 1234


def _question(text: str) -> str:
    return f"Question: {text}\nAnswer:"


def _choice(context: str, options: list[str], right: int, ending: str = "") -> _Row:
    return {"context": context, "ending": ending, "options": options, "label": "ABCDE"[right]}


def _arc(row: _Row) -> _Row:
    right = row["choices"]["label"].index(row["answerKey"])
    return _choice(_question(row["question"]), row["choices"]["text"], right)


def _piqa(row: _Row) -> _Row:
    return _choice(_question(row["goal"]), [row["sol1"], row["sol2"]], row["label"])


def _sciq(row: _Row) -> _Row:
    options = [*(row[f"distractor{n}"] for n in (1, 2, 3)), row["correct_answer"]]
    return _choice(f"{row['support'].lstrip()}\n{_question(row['question'])}", options, 3)


def _winogrande(row: _Row) -> _Row:
    before, _, after = row["sentence"].partition("_")
    return _choice(before, [row["option1"], row["option2"]], int(row["answer"]) - 1, after.strip())


def _mmlu(row: _Row) -> _Row:
    subject = row["subject"].replace("_", " ")
    heading = f"The following are multiple choice questions (with answers) about {subject}.\n"
    options = (f"{letter}. {text}" for letter, text in zip("ABCD", row["choices"], strict=True))
    lines = [heading, row["question"].strip(), *options, "Answer:"]
    return _choice("\n".join(lines), list("ABCD"), row["answer"])


_PROMPTS: dict[str, Callable[[_Row], _Row]] = {
    "arc_easy": _arc,
    "arc_challenge": _arc,
    "piqa": _piqa,
    "sciq": _sciq,
    "winogrande": _winogrande,
    "mmlu": _mmlu,
}


def with_prompts(name: str, table: Table, training_rows: Callable[[], Table]) -> Table:
    """Add the columns that a benchmark's task reads. Any other data set is returned as it is.

    Args:
        name: The built-in data set.
        table: One of its splits.
        training_rows: Reads its training split, from which GSM8K's examples are drawn.
    """
    if name != "gsm8k" and name not in _PROMPTS:
        return table
    try:
        prompt = _with_examples(training_rows()) if name == "gsm8k" else _PROMPTS[name]
        rows = list(map(prompt, _rows(table)))
    except (KeyError, ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"{table.origin}: is not laid out as {name} is on the Hub ({error!r})."
        ) from None
    added = {key: [row[key] for row in rows] for key in (rows or [{}])[0]}
    return replace(table, cells=table.cells | added, class_names={})


def _with_examples(training: Table) -> Callable[[_Row], _Row]:
    solved = [f"{_question(row['question'])} {row['answer']}" for row in _rows(training)]
    random = Random(_SHOT_SEED)
    return lambda row: {
        "context": "\n\n".join([*random.sample(solved, _SHOTS), _question(row["question"])])
    }


def _rows(table: Table) -> list[_Row]:
    columns = (table.values(name) for name in table.columns)
    return [dict(zip(table.columns, cells, strict=True)) for cells in zip(*columns, strict=True)]
