"""Score saved classifiers on a user's rows, as Transformers' own pipeline would serve them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, pipeline

from curlora.checkpoints.adapter_files import peft_settings, read_adapter_weights
from curlora.checkpoints.finding import distinct_titles
from curlora.checkpoints.folders import (
    base_files,
    is_saved_classifier,
    is_sentence_classifier,
    local_folder,
    recorded_base,
)
from curlora.checkpoints.peft_adapter import load_exactly
from curlora.config import TaskConfig
from curlora.config.document import Document
from curlora.data.cells import label_key
from curlora.data.encoders import class_names, not_single_label, refuse_other_notation
from curlora.data.examples import Split, TaskData, batched, spread
from curlora.data.json_settings import read_settings
from curlora.data.model_files import ModelFiles
from curlora.data.saved_weights import ADAPTER_CONFIG
from curlora.data.sources import require_path
from curlora.data.tasks import load_task
from curlora.diff.measurement import Measurement
from curlora.diff.sentence_classifiers import SentenceClassifier
from curlora.diff.user_tasks import scored_part
from curlora.errors import InputError
from curlora.findings.wording import make_finding
from curlora.guessing.splits import group_into_tasks
from curlora.guessing.tasks import guess_task
from curlora.model.hardware import choose_device
from curlora.model.load_errors import loading, refuse_missing_weights
from curlora.model.loading import load_tokenizer, quiet_libraries
from curlora.model.tensors import DivergedError
from curlora.names import format_names, unused_name
from curlora.progress import Advance, Progress
from curlora.store.diff_records import RULES, DiffInfo
from curlora.store.finding_records import Finding
from curlora.store.manifest import TaskInfo
from curlora.store.measurements import Predictions
from curlora.store.task_records import split_info
from curlora.tasks.base import score_logits

_BATCH_SIZE = 32


@dataclass(frozen=True)
class _Pipeline:
    """Transformers' text-classification pipeline, with its tokenizer and its model's classes."""

    served: Any
    tokenizer: Any
    classes: list[str]

    def logits(self, rows: Sequence[tuple[str, ...]]) -> torch.Tensor:
        """Return the logits of some rows of one or two texts, of shape (rows, classes)."""
        texts = (dict(zip(("text", "text_pair"), row, strict=False)) for row in rows)
        answers = self.served(
            texts, batch_size=_BATCH_SIZE, truncation=True, top_k=None, function_to_apply="none"
        )
        by_class = ({each["label"]: each["score"] for each in answer} for answer in answers)
        return torch.tensor([[scores[name] for name in self.classes] for scores in by_class])


@dataclass(frozen=True)
class _Classifier:
    """A saved sequence classifier.

    Args:
        files: The files of the whole model or, for an adapter, of its base model.
        classes: The class names, in the order of the logits.
        adapter: The adapter's folder, or None for a whole model.
        has_borrowed_names: Whether an adapter's classes are named as its base model's are.
        is_sentence_model: Whether it was exported for sentence-transformers.
    """

    files: ModelFiles
    classes: list[str]
    adapter: Path | None = None
    has_borrowed_names: bool = False
    is_sentence_model: bool = False

    @classmethod
    def find(cls, name: str) -> "_Classifier":
        """Return the classifier saved at a folder or Hub id, without loading the model.

        Raises `InputError` if `name` is not a single-label Transformers classifier.
        """
        if not is_saved_classifier(name):
            raise InputError(
                f"{name}: is not one of Transformers' classifiers, so it cannot be compared with "
                "one. Give the predictions of both to `curlora score`."
            )
        folder = local_folder(name)
        if is_sentence_classifier(name):
            classes = _read_labels(folder / "labels.json")
            return cls(base_files(name), classes, is_sentence_model=True)
        if not (folder / ADAPTER_CONFIG).is_file():
            files = base_files(name)
            reason = not_single_label(files.config)
            if reason:
                raise InputError(f"{name}: cannot be compared by class, as {reason}.")
            return cls(files, class_names(files.config))
        files = recorded_base(name)
        peft_settings(folder, read_settings(folder / ADAPTER_CONFIG))
        _, weights = read_adapter_weights(folder)
        # PEFT saves no class names. `curlora export` does, and a base classifier has its own.
        labels = folder / "labels.json"
        if labels.is_file():
            return cls(files, _read_labels(labels), folder)
        heads = (w for key, w in weights.items() if {"classifier", "score"} & {*key.split(".")})
        count = min(map(len, heads), default=0)
        classes = class_names(files.config)
        if count not in (0, len(classes)):
            return cls(files, [str(number) for number in range(count)], folder)
        return cls(files, classes, folder, has_borrowed_names=True)

    def serve(self, tokenizer: Any, device: torch.device) -> "_Pipeline | SentenceClassifier":
        """Load the classifier in float32 on `device`, with the library that would serve it.

        The tokenizer's pad token and length limit are set in place, to suit the model.
        """
        if self.is_sentence_model:
            return SentenceClassifier.load(self.files, self.classes, device)
        with loading(self.files, "weights"):
            loaded: Any = AutoModelForSequenceClassification.from_pretrained(
                self.files.location,
                revision=self.files.commit,
                dtype=torch.float32,
                id2label=dict(enumerate(self.classes)),
                label2id={name: number for number, name in enumerate(self.classes)},
                ignore_mismatched_sizes=bool(self.adapter),
                use_safetensors=True,
                use_kernels=False,
                output_loading_info=True,
            )
        model, report = loaded
        # Transformers has filled these with random numbers.
        uninitialised = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if self.adapter:
            _attach_adapter(self.adapter, model, uninitialised, self.files)
        else:
            refuse_missing_weights(self.files, model, uninitialised, report["unexpected_keys"])
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if not tokenizer.pad_token:
            raise InputError(
                f"{tokenizer.name_or_path}: its tokenizer has no token to pad rows with. Set "
                "`pad_token` in its tokenizer_config.json."
            )
        text_config = model.config.get_text_config()
        if text_config.pad_token_id is None:
            text_config.pad_token_id = tokenizer.pad_token_id
        limit = min(tokenizer.model_max_length, self.files.max_length or tokenizer.model_max_length)
        tokenizer.model_max_length = limit
        served = pipeline("text-classification", model, tokenizer=tokenizer, device=device)
        return _Pipeline(served, tokenizer, self.classes)

    @property
    def has_tokenizer(self) -> bool:
        """Whether the model's files include a tokenizer. A Trainer's checkpoint often has none."""
        return any(map(self.files.find, ("tokenizer.json", "tokenizer_config.json", "vocab.txt")))


def _read_labels(file: Path) -> list[str]:
    """Return the class names in a labels.json file. Raise `InputError` if it is not a list."""
    try:
        labels = json.loads(file.read_bytes())
    except (OSError, ValueError):
        labels = None
    if not (labels and isinstance(labels, list)):
        raise InputError(f'{file}: must list the classes in order, as in ["bad", "good"].')
    return list(map(str, labels))


def _attach_adapter(adapter: Path, model: Any, uninitialised: set[str], base: ModelFiles) -> None:
    """Load a PEFT adapter into a classifier in place, or raise `InputError` if it does not fit.

    Args:
        adapter: The adapter's folder.
        model: The base model, loaded as a classifier.
        uninitialised: The names of the weights that the base lacks, which the adapter must supply.
        base: The base model's files, for messages.
    """
    _, weights = read_adapter_weights(adapter)
    saved = {key.removeprefix("base_model.model.").replace(".base_layer", "") for key in weights}
    lacking = sorted(uninitialised - saved)
    if lacking:
        layers = list(dict.fromkeys(key.rpartition(".")[0] for key in lacking))
        raise InputError(
            f"{adapter}: was saved without its head. Neither it nor {base.settings.name} has "
            f"{format_names(layers)}, so that would be random. Train it again, with those layers "
            "in `modules_to_save`."
        )
    try:
        config = PeftConfig.from_pretrained(str(adapter))
        config.inference_mode = False  # `load_exactly` knows the adapter's weights by this
        adapted: Any = get_peft_model(model, config)
    except Exception as error:  # each PEFT method raises its own kind of error
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{adapter}: does not fit {type(model).__name__}. PEFT says: {reason}"
        ) from None
    # PEFT trains a copy of the head, so the base classifier's head is no substitute.
    copies = (key for key, _ in adapted.named_parameters() if ".modules_to_save.default." in key)
    trained = {key.replace(".modules_to_save.default", "") for key in copies}
    unsaved = sorted(trained - weights.keys())
    if unsaved:
        raise InputError(
            f"{adapter}: was saved without its head: it lacks {unsaved[0]}, which it trained. Save "
            "it again, with PEFT's `save_pretrained`."
        )
    try:
        load_exactly(adapted, weights)
    except InputError as error:
        raise InputError(f"{adapter}: {error}") from None
    adapted.eval()


def measure_classifiers(
    names: Sequence[str], files: Sequence[Path], limit: int | None, device: str, progress: Progress
) -> tuple[Measurement, dict[str, Measurement]]:
    """Score classifiers on labelled rows. Return the base's results, and the others' by name.

    Args:
        names: The classifiers' folders or Hub ids. The first is the base.
        files: Labelled rows, in any layout that `init` reads.
        limit: The most rows of each task. By default all.
        device: The value of `--device`.
        progress: Shows progress and notices.
    """
    models = [_Classifier.find(name) for name in names]
    titles = distinct_titles(names)
    tasks = {data.name: data for data in _load_tasks(files, limit, models[-1].classes, progress)}
    findings = []
    for model, title in zip(models, titles, strict=True):
        if model.has_borrowed_names:
            source = model.files.settings.name
            evidence = f"{title}: the adapter has no class names, so those of {source} were used."
            findings.append(make_finding("class-names-assumed", evidence, title))
            progress.say(findings[-1].message)
        for data in tasks.values():
            refuse_other_notation(data.name, data.classes, model.classes)
            known = set(map(label_key, model.classes))
            new = [name for name in data.classes if label_key(name) not in known]
            if new:
                progress.say(f"{title}: lacks these classes of {data.name}: {format_names(new)}.")
    total_rows = sum(len(data.eval) for data in tasks.values())
    found = []
    with quiet_libraries():
        for model, title in zip(models, titles, strict=True):
            with_tokenizer = next((each for each in (model, *models) if each.has_tokenizer), model)
            served = model.serve(load_tokenizer(with_tokenizer.files), choose_device(device))
            for data in tasks.values():
                cut = _truncation_finding(served.tokenizer, data)
                if cut and cut not in findings:
                    findings.append(cut)
                    progress.say(cut.message)
            with progress.activity(f"{title}: label", total_rows) as advance:
                try:
                    found.append({n: _predict(served, d, advance) for n, d in tasks.items()})
                except DivergedError:
                    raise InputError(
                        f"{title}: its scores are NaN or infinite, so its training diverged. Give "
                        "an earlier checkpoint, or train it with a lower learning rate."
                    ) from None
    info = DiffInfo(
        base=names[0], kinds=dict.fromkeys(tasks, "task"), of_classifiers=True, rules=RULES
    )
    described = [_task_info(data) for data in tasks.values()]
    base, *tuned = (Measurement(info, described, predictions) for predictions in found)
    base.findings = findings
    base.inputs = {name: data.eval for name, data in tasks.items()}
    return base, dict(zip(titles[1:], tuned, strict=True))


def _load_tasks(
    files: Sequence[Path], limit: int | None, known: list[str], progress: Progress
) -> Iterator[TaskData]:
    """Yield a classification task, with its evaluation rows, for each group of the user's files.

    Args:
        files: The files of `--task`.
        limit: The most rows of each task. By default all.
        known: The classifier's classes, for a file whose rows are all of one class.
        progress: Shows notices.
    """
    names: list[str] = []
    for stem, parts in group_into_tasks([*map(require_path, files)]):
        name = unused_name(stem, names)
        names.append(name)
        part = scored_part(name, parts)
        guess = guess_task(name, [replace(part, role="test")], has_template=False)
        if not guess.data and "label" in guess.settings:  # its rows may all be of one class
            task = Document({}, origin=name).validate(TaskConfig, guess.settings)
            with suppress(InputError):
                guess.data = load_task(task, 0, None, inherited=known)
        data = guess.data
        if not data:
            raise InputError(f"--task {guess.notices[-1]}")
        if not data.task.has_classes or len(data.task.text) > 2:
            raise InputError(f"--task {part}: needs a column of classes, and one or two of text.")
        rows = list(spread(data.eval.examples, limit or len(data.eval)))
        columns = f"text: {format_names(data.task.text)}; label: {data.task.label}"
        progress.say(f"{name}: is scored on {len(rows):,} rows of {part} ({columns}).")
        for notice in data.notices:
            progress.say(notice)
        yield replace(data, eval=Split(rows))


def _truncation_finding(tokenizer: Any, data: TaskData) -> Finding | None:
    """Return a finding that counts the rows longer than the tokenizer's limit, or None."""
    columns = map(list, zip(*(row.texts for row in data.eval.examples), strict=True))
    rows = tokenizer(*columns, verbose=False)["input_ids"]
    limit = tokenizer.model_max_length
    count = sum(len(tokens) > limit for tokens in rows)
    if not count:
        return None
    message = (
        f"{data.name}: {count:,} of {len(rows):,} evaluation rows are cut to {limit:,} tokens, "
        "which is all that the model can read."
    )
    return Finding(code="inputs-truncated", task=data.name, message=message)


def _predict(
    served: _Pipeline | SentenceClassifier, data: TaskData, advance: Advance
) -> Predictions:
    """Run a classifier on a task's evaluation rows, and return the scored predictions.

    Rows are batched in order of length, to save padding. Class names are spelled as in the data.
    """
    examples = data.eval.examples
    order = sorted(range(len(examples)), key=lambda row: sum(map(len, examples[row].texts)))
    logits = torch.empty(len(examples), len(served.classes))
    for rows in batched(order, 8 * _BATCH_SIZE):
        logits[list(rows)] = served.logits([examples[row].texts for row in rows])
        advance(len(rows))
    spelled = {label_key(name): name for name in data.classes}
    return score_logits(examples, logits, [spelled.get(label_key(c), c) for c in served.classes])


def _task_info(data: TaskData) -> TaskInfo:
    split = split_info(data.eval)
    return TaskInfo(name=data.name, format="imported", classes=data.classes, train=None, eval=split)
