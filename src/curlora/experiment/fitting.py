"""Resolve the defaults of an experiment that depend on its model."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.config import Experiment, Method
from curlora.config.strategies import AnchorSettings
from curlora.data.anchors import anchors_in_chats, with_anchor_chat
from curlora.data.encoders import AVERAGING_KEY, not_single_label
from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.names import format_names

_READ_MODULES = ("Transformer", "Pooling", "Normalize")
_MAX_NEW_TOKENS = 512


@dataclass(frozen=True)
class Fitted:
    """An experiment whose model-dependent defaults are resolved.

    Args:
        experiment: The experiment, with those defaults filled in.
        known_classes: The model's classes, if it is a classifier whose head the first task
            continues to train.
        notices: Messages that tell the user what was decided.
    """

    experiment: Experiment
    known_classes: list[str]
    notices: list[str]


def fit_to_model(experiment: Experiment, files: ModelFiles | None) -> Fitted:
    """Return the experiment with its model-dependent defaults resolved, as a `Fitted`.

    Raises `InputError` if the model is an encoder and the experiment asks for what it cannot do.

    Args:
        experiment: The resolved experiment.
        files: The experiment's model, or None if it is not available. Then nothing changes.
    """
    if files is None:
        return Fitted(experiment, [], [])
    methods = [with_anchor_chat(m, anchors_in_chats(m, files)) for m in experiment.methods]
    experiment = replace(experiment, methods=methods)
    return _fit_to_encoder(experiment, files) if files.encoder else Fitted(experiment, [], [])


def fit_max_new_tokens(
    inputs: Inputs, tokenizer: ModelTokenizer | None, unchanged: Collection[str] = ()
) -> Inputs:
    """Return the inputs with `max_new_tokens` increased to fit each task's reference answers.

    A value that the user set is kept. The new value is at most 512, or half the model's context.

    Args:
        inputs: The experiment's tasks.
        tokenizer: The model's tokenizer. If None, nothing changes.
        unchanged: The names of the tasks to leave as they are.
    """
    if tokenizer is None:
        return inputs
    limit = min(_MAX_NEW_TOKENS, (tokenizer.max_length or 2 * _MAX_NEW_TOKENS) // 2)
    tasks = dict(inputs.tasks)
    for name, data in inputs.tasks.items():
        task = data.task
        if name in unchanged or not task.writes_answers or "max_new_tokens" in task.given():
            continue
        rows = [*data.eval.examples, *(data.dev.examples if data.dev else ())]
        answers = [min(row.right_answers, key=len).strip() for row in rows]
        longest = max(map(len, tokenizer.raw.encode_batch_fast(answers, False, False)), default=0)
        room = min(longest + longest // 4, limit)  # the model may spell an answer in more tokens
        if min(longest, room) > task.max_new_tokens:
            notice = f"{name}: `max_new_tokens` is {room}, as its longest answer has {longest:,}."
            task = task.model_copy(update={"max_new_tokens": room})
            tasks[name] = replace(data, task=task, notices=(*data.notices, notice))
    return replace(inputs, tasks=tasks)


def _fit_to_encoder(experiment: Experiment, files: ModelFiles) -> Fitted:
    """Adjust an experiment for an encoder, or raise `InputError` if an encoder cannot run it.

    This finds the classes of an existing head, drops perplexity if there is no masked-token head,
    and encodes two-text tasks as pairs.
    """
    name = files.settings.name
    problem = next(_encoder_problems(experiment, files), None)
    if problem:
        raise InputError(problem)
    known = [] if files.settings.new_head else files.classes
    notices = []
    first = next((task for task in experiment.tasks if not task.watch), None)
    if known and first:
        notices.append(
            f"{first.name}: goes on from the head of {name}, with its classes "
            f"({format_names(known)}). For a head without them, set `model.new_head: true`."
        )
    unused = [module for module in files.sentence_modules if module not in _READ_MODULES]
    if unused:
        notices.append(f"{name}: heads read its pooled states, without its {format_names(unused)}.")
    if experiment.texts and not files.predicts_tokens:
        notices.append(f"{name}: has no masked-token head, so `perplexity` is not measured.")
        experiment = replace(experiment, file=experiment.file.model_copy(update={"perplexity": []}))
    methods = [_with_pairs(method, experiment) for method in experiment.methods]
    return Fitted(replace(experiment, methods=methods), known, notices)


def _encoder_problems(experiment: Experiment, files: ModelFiles) -> Iterator[str]:
    """Yield an error message for each task, method or model setting that the encoder cannot use."""
    name, settings = files.settings.name, files.settings
    for task in experiment.tasks:
        if not task.spec.has_head:
            advice = "Set `format: head`" if task.has_classes else "Use a causal language model"
            if task.has_classes and task.watch:
                advice += " and name a trained task's `head`"
            yield (
                f"{task.name}: needs a model that writes text, and {name} is an encoder. {advice}."
            )
    for method in experiment.methods:
        if any(each.readout == "last_position" for each in method.training.values()):
            yield f"{method.name}: `readout` has no effect on an encoder. Use `model.pooling`."
        for anchor in (each for each in method.strategies if isinstance(each, AnchorSettings)):
            if not files.predicts_tokens:
                yield f"{method.name}: `anchor` needs a masked-token head, which {name} lacks."
            if anchor.chat or anchor.fresh:
                yield f"{method.name}: an encoder writes no passages. Remove `chat` and `fresh`."
    if files.config.get(AVERAGING_KEY) and settings.pooling != "mean":
        yield f"model {name}: has mean pooling built in. Remove `model.pooling`."
    if settings.new_head and not files.classes:
        yield f"model {name}: is no classifier, so `new_head` has no effect. Remove it."
    if files.classes and not settings.new_head:
        reason = not_single_label(files.config)
        if settings.pooling != files.saved_pooling:
            reason = f"it was trained with {files.saved_pooling} pooling"
        if reason:
            yield f"model {name}: its head is of no use, as {reason}. Set `model.new_head: true`."


def _with_pairs(method: Method, experiment: Experiment) -> Method:
    """Return the method with two-text tasks tokenized as pairs, unless `pair_separator` is set."""
    training = dict(method.training)
    for task in experiment.tasks:
        if len(task.text) == 2 and "pair_separator" not in training[task.name].given():
            training[task.name] = training[task.name].model_copy(update={"pair_separator": None})
    return replace(method, training=training)
