"""`curlora.protect`: keep a model near its base while the user's own Trainer trains it."""

from pathlib import Path
from typing import Any

from curlora.callbacks.live import LiveModel, require_count, require_size
from curlora.callbacks.protector import Protector
from curlora.callbacks.training_turns import training_turns
from curlora.chat.open_prompts import usual_system_prompt
from curlora.diff.command import File
from curlora.diff.training_prompts import training_prompts
from curlora.errors import InputError
from curlora.training.crossed_targets import CrossedTargets

_MIN_ROWS = 2
_MAX_ROWS = 32


def protect(
    trainer: Any,
    weight: float = 1.0,
    *,
    rows: int | None = None,
    prompts: File | None = None,
    system: str | None = None,
    tokenizer: Any = None,
    base: Any = None,
) -> None:
    """Make a trainer also keep the base model's answers to general prompts. Call it before `train`.

    Each step gets an extra loss term, the KL divergence from the base model on those prompts, and
    on requests that are made from the trainer's own chats without being its task. The term is
    logged as `forgetting/anchor`, and is no part of the trainer's `loss`.

    Args:
        trainer: A Transformers `Trainer`, or a subclass such as TRL's `SFTTrainer` or `DPOTrainer`.
        weight: Multiplies the term, which is the KL divergence from the base model.
        rows: General prompts for each optimizer step. By default half the effective batch size,
            from 2 to 32.
        prompts: A file of general prompts, in place of the built-in ones.
        system: The system prompt that the model will get general requests under. By default the one
            that the trainer's chats share. An empty one means none.
        tokenizer: The model's. By default the trainer's `processing_class`.
        base: The model to stay near, as a folder, a Hub id or a model. By default the model with
            its adapter off or, if more than an adapter trains, the model as it was loaded.
    """
    require_size("protect", weight=weight)
    require_count("protect", rows=rows)
    live = LiveModel(trainer, tokenizer, "protect", base)
    general, notices = training_prompts(
        Path(prompts).expanduser() if prompts else None, live.is_chat, live.tokenizer
    )
    if system and not live.is_chat:
        raise InputError("protect: the model has no chat template to put `system` in. Remove it.")
    turns = training_turns(trainer.train_dataset, live.tokenizer) if live.is_chat else []
    if live.is_chat and not turns:
        notices.append(
            "no chats could be read from the trainer's `input_ids`, so requests near its task are "
            "not protected. Run `curlora diff` afterwards, with --task."
        )
    if system is None:
        system = usual_system_prompt([turn.prompt for turn in turns])
    targets = CrossedTargets(general, turns, system, live.tokenizer, live.is_chat)
    for notice in (*notices, *targets.notices):
        live.say(notice)
    rows = rows or min(max(live.rows_a_step // 2, _MIN_ROWS), _MAX_ROWS)
    protector = Protector(live, targets, weight, rows)
    live.release_base()
    trainer.remove_callback(Protector)  # a notebook's cell may be run twice
    # First, so that its term is in the logs before the trackers read them.
    trainer.callback_handler.callbacks.insert(0, protector)
