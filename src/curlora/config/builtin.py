"""The built-in data sets, and the defaults that a task gets by naming one."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curlora.config.base import config_error
from curlora.config.specs import FORMATS
from curlora.errors import suggest

_ROLES = ("train", "eval")


@dataclass(frozen=True)
class BuiltinData:
    """A built-in data set's location on the Hub, and the default settings of its task."""

    repo: str
    file: str
    """The Parquet file of a `{split}` in the Hub repository."""
    splits: tuple[str, ...]
    revision: str | None = None
    text_from: tuple[str, ...] = ()
    """The Hub's columns that are joined to make `text`."""
    task: dict[str, Any] = field(default_factory=dict)
    """The default settings of a task that names this data set. Empty for a plain text."""
    prompt: str | None = None
    words: tuple[str, ...] = ()
    """For `format: label_words`, each class's word in order. By default the class names."""


def _classification(text: list[str], classes: list[str], eval_split: str) -> dict[str, Any]:
    """Return the default settings of a classification task whose labels are 0, 1, and so on."""
    return {
        "train": {"split": "train"},
        "eval": {"split": eval_split},
        "text": text,
        "labels": dict(enumerate(classes)),
    }


def _glue(
    name: str, text: list[str], classes: list[str], prompt: str, words: tuple[str, ...] = ()
) -> BuiltinData:
    """Describe the GLUE task `name`, which is evaluated on its validation split."""
    return BuiltinData(
        "nyu-mll/glue",
        f"{name}/{{split}}-00000-of-00001.parquet",
        ("train", "validation", "test"),
        task=_classification(text, classes, "validation"),
        prompt=prompt,
        words=words,
    )


def _benchmark(repo: str, file: str, splits: tuple[str, ...], **task: Any) -> BuiltinData:
    """Describe a benchmark that is evaluated on the first of `splits`, and never trained on.

    `task` holds its task settings. The default is multiple choice, with the columns that
    `data/benchmarks.py` produces.
    """
    choice = {"format": "harness_choice", "text": ["context", "ending"], "choices": "options"}
    task = {"watch": True, "eval": {"split": splits[0]}} | (task or choice)
    return BuiltinData(repo, file, splits, task=task)


_ONE_FILE = "{split}-00000-of-00001.parquet"
_CONVERTED = "refs/convert/parquet"
_INTENTS = tomllib.loads(Path(__file__).with_name("intents.toml").read_text(encoding="utf-8"))
_INTENT_PROMPT = "{text}\nQuestion: What is the intent of this message?\nAnswer:"
_NEWS_SECTIONS = ["World", "Sports", "Business", "Science or Technology"]
_ENTITY_KINDS = [
    *("Company", "Educational Institution", "Artist", "Athlete", "Office Holder"),
    *("Mean of Transportation", "Building", "Natural Place", "Village", "Animal", "Plant"),
    *("Album", "Film", "Written Work"),
]

# The prompts of mrpc and sst2 are lm-evaluation-harness's, so that scores can be compared.
BUILTIN = {
    "mrpc": _glue(
        "mrpc",
        ["sentence1", "sentence2"],
        ["not_equivalent", "equivalent"],
        "Sentence 1: {sentence1}\nSentence 2: {sentence2}\n"
        "Question: Do both sentences mean the same thing?\nAnswer:",
        ("no", "yes"),
    ),
    "sst2": _glue(
        "sst2",
        ["sentence"],
        ["negative", "positive"],
        "{sentence}\nQuestion: Is this sentence positive or negative?\nAnswer:",
    ),
    "rte": _glue(
        "rte",
        ["sentence1", "sentence2"],
        ["entailment", "not_entailment"],
        "Text: {sentence1}\nClaim: {sentence2}\n"
        "Question: Does the claim follow from the text?\nAnswer:",
        ("yes", "no"),
    ),
    "cola": _glue(
        "cola",
        ["sentence"],
        ["unacceptable", "acceptable"],
        "{sentence}\nQuestion: Is this sentence grammatical?\nAnswer:",
        ("no", "yes"),
    ),
    # The repository holds a loading script; the Hub's Parquet conversion is on another branch.
    "sentiment140": BuiltinData(
        "stanfordnlp/sentiment140",
        "sentiment140/{split}/0000.parquet",
        ("train", "test"),
        revision=_CONVERTED,
        task={
            # Swapped, as in the benchmark: only the 498 test rows have all three classes.
            "train": {"split": "test"},
            "eval": {"split": "train", "limit": 2000, "sample": "balanced"},
            "text": ["text"],
            "label": "sentiment",
            "labels": {0: "negative", 2: "neutral", 4: "positive"},
        },
        prompt="{text}\nQuestion: Is this tweet positive, negative or neutral?\nAnswer:",
    ),
    "ag_news": BuiltinData(
        "fancyzhx/ag_news",
        "data/{split}-00000-of-00001.parquet",
        ("train", "test"),
        task=_classification(["text"], _NEWS_SECTIONS, "test"),
        prompt="{text}\nQuestion: In which section of the news does this belong?\nAnswer:",
        words=("World", "Sports", "Business", "Technology"),
    ),
    "dbpedia": BuiltinData(
        "fancyzhx/dbpedia_14",
        "dbpedia_14/{split}-00000-of-00001.parquet",
        ("train", "test"),
        text_from=("title", "content"),
        task=_classification(["text"], _ENTITY_KINDS, "test"),
        prompt="{text}\nQuestion: What kind of thing does this describe?\nAnswer:",
        words=(
            *("company", "school", "artist", "athlete", "politician", "vehicle", "building"),
            *("landform", "village", "animal", "plant", "album", "film", "publication"),
        ),
    ),
    "banking77": BuiltinData(
        "PolyAI/banking77",
        "default/{split}/0000.parquet",
        ("train", "test"),
        revision=_CONVERTED,
        task=_classification(["text"], _INTENTS["banking77"].split(), "test"),
        prompt=_INTENT_PROMPT,
    ),
    "clinc150": BuiltinData(
        "clinc/clinc_oos",
        f"plus/{_ONE_FILE}",
        ("train", "validation", "test"),
        task=_classification(["text"], _INTENTS["clinc150"].split(), "test") | {"label": "intent"},
        prompt=_INTENT_PROMPT,
    ),
    "squad": BuiltinData(
        "rajpurkar/squad",
        "plain_text/{split}-00000-of-00001.parquet",
        ("train", "validation"),
        task={
            "format": "generation",
            "train": {"split": "train"},
            "eval": {"split": "validation"},
            "answer": "answers",
            "metric": "squad_f1",
            "group": "context",
            "truncate": "context",
        },
        prompt="Passage: {context}\nQuestion: {question}\nAnswer:",
    ),
    "arc_easy": _benchmark("allenai/ai2_arc", f"ARC-Easy/{_ONE_FILE}", ("test", "validation")),
    "arc_challenge": _benchmark(
        "allenai/ai2_arc", f"ARC-Challenge/{_ONE_FILE}", ("test", "validation")
    ),
    "piqa": _benchmark("baber/piqa", "piqa_{split}.parquet", ("validation",)),
    "winogrande": _benchmark("allenai/winogrande", f"winogrande_xl/{_ONE_FILE}", ("validation",)),
    "sciq": _benchmark("allenai/sciq", f"data/{_ONE_FILE}", ("test", "validation")),
    "mmlu": _benchmark("cais/mmlu", f"all/{_ONE_FILE}", ("test", "validation")),
    "lambada_openai": _benchmark(
        "EleutherAI/lambada_openai",
        "default/{split}/default.parquet",
        ("test",),
        format="harness_last_word",
    ),
    "gsm8k": _benchmark(
        "openai/gsm8k",
        f"main/{_ONE_FILE}",
        ("test", "train"),
        format="harness_gsm8k",
        text=["context", "answer"],
    ),
    "wikitext2": BuiltinData(
        "Salesforce/wikitext",
        "wikitext-2-raw-v1/{split}-00000-of-00001.parquet",
        ("test", "validation", "train"),
    ),
}
BUILTIN_TASKS = [name for name, data in BUILTIN.items() if data.task]
BENCHMARKS = [name for name in BUILTIN_TASKS if BUILTIN[name].task.get("watch")]


def with_builtin(entry: Any) -> Any:
    """Return a raw task `entry` with the defaults of the built-in task that it names filled in.

    An entry for the user's own data gets no defaults. Raises a `config_error` if the entry needs a
    built-in task that does not exist.
    """
    task = {"name": entry} if isinstance(entry, str) else entry
    if not isinstance(task, dict):
        return task
    name = task.get("builtin", task.get("name"))
    if not isinstance(name, str):
        return task
    user_roles = [role for role in _ROLES if _is_user_source(task.get(role), name)]
    # A user's own cola.csv is not the built-in cola, unless the entry asks for that.
    is_all_user_data = "train" in user_roles and ("eval" in user_roles or task.get("eval") is None)
    can_mix_sources = name in BUILTIN_TASKS and name not in (*BENCHMARKS, *_INTENTS)
    if "builtin" not in task and (is_all_user_data or (user_roles and not can_mix_sources)):
        return task
    if name not in BUILTIN_TASKS:
        raise config_error(
            f'"{name}" is not a built-in task. {suggest(name, BUILTIN_TASKS)} '
            "For a task of your own, give its `train` file."
        )
    defaults = _builtin_defaults(name, task)
    filled = {"name": name, **defaults, **task}
    for role in _ROLES:
        if role not in user_roles and isinstance(filled.get(role), dict):
            filled[role] = {"builtin": name, **defaults.get(role, {}), **filled[role]}
    return filled


def _is_user_source(source: Any, name: str) -> bool:
    """Return whether a raw `train` or `eval` source is other than the built-in data set `name`."""
    if not isinstance(source, dict):
        return source is not None
    return source.get("builtin") != name and bool(source.keys() - {"split", "limit", "sample"})


def _builtin_defaults(name: str, task: dict[str, Any]) -> dict[str, Any]:
    """Return the default settings of the built-in task `name`, for the format that `task` asks.

    Raises a `config_error` if the data set does not support that format, or if the entry changes a
    benchmark's `format`, `watch` or `train`.
    """
    data = BUILTIN[name]
    defaults = dict(data.task)
    if name in BENCHMARKS:
        for key in ("format", "watch", "train"):
            if task.get(key, defaults.get(key)) != defaults.get(key):
                raise config_error(
                    f"cannot be set, since {name} is a benchmark, and is only watched.", key
                )
        return defaults
    if task.get("watch") is True and "head" not in task:
        defaults.setdefault("format", "label_words")
    chosen = task.get("format", defaults.get("format", "head"))
    if not (isinstance(chosen, str) and chosen in FORMATS):
        return defaults  # validation lists the formats
    native = FORMATS[data.task.get("format", "head")]
    possible = [
        spec.name
        for spec in FORMATS.values()
        if spec.has_answers and spec.generates == native.generates and not spec.is_benchmark
    ]
    if chosen not in possible:
        raise config_error(f"{name} can have the format `{'` or `'.join(possible)}`.", "format")
    if not FORMATS[chosen].has_head:
        defaults.pop("text", None)
        defaults |= _default_prompt_and_words(data, task)
    if "prompt" in task or "text" in task:
        truncated_column = defaults.get("truncate")
        if f"{{{truncated_column}}}" not in str(task.get("prompt")):
            defaults.pop("truncate", None)
    return defaults


def _default_prompt_and_words(data: BuiltinData, task: dict[str, Any]) -> dict[str, Any]:
    """Return a built-in task's default `prompt` and label `words`, where they still apply.

    The prompt is left out if `task` sets other text columns, and the words if it sets other
    classes. With `prompt: null`, the data set's default `text` columns are returned too.
    """
    wording: dict[str, Any] = {}
    if "text" not in task:
        wording["prompt"] = data.prompt
        if "prompt" in task and task["prompt"] is None and "text" in data.task:
            wording["text"] = data.task["text"]
    if data.words and not {"labels", "classes"} & task.keys():
        wording["words"] = dict(zip(data.task["labels"].values(), data.words, strict=True))
    return wording
