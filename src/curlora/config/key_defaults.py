"""Each setting's default in format 1. A setting at this value is left out of stored keys.

A key is the hash that identifies stored work. Settings are compared with these tables, and not with
the current defaults, so a default can improve while stored keys stay valid. Never change a value
here. Add a new setting with the value that gives the behaviour from before it existed.
"""

from collections.abc import Mapping
from typing import Any

METHOD_DEFAULTS: Mapping[str, Any] = {
    # The adapters' settings
    "rank": 16,
    "alpha": 1.0,
    "target_modules": None,
    "init": "peft",
    "sampling": "inverted",
    "smoothing": 0.0,
    "replacement": False,
    "features": 3000,
    "config": {},
    # The training settings
    "epochs": 3,
    "batch_size": 32,
    "learning_rate": 2.5e-4,
    "head_learning_rate": 1e-3,
    "schedule": "cosine",
    "warmup_ratio": 0.1,
    "warmup_steps": None,
    "schedule_steps": None,
    "weight_decay": 0.0,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
    "shuffle": True,
    "dropout": False,
    "max_length": 256,
    "strip_text": True,
    "pair_separator": "\n",
    "readout": "last_token",
    "padding_side": "right",
    "eval_batch_size": 32,
    "head_bias": False,
    "head_init": "zeros",
    "head_seed": None,
}

STRATEGY_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "replay": {"weight": 1.0, "size": 200, "batch_size": None},
    "ewc": {"weight": 100.0, "rows": 200},
    "distill": {"weight": 1.0, "temperature": 2.0, "rows": 128},
    "anchor": {
        "weight": 1.0,
        "text": None,
        "passages": 128,
        "length": 48,
        "batch_size": 2,
        "chat": False,
        "fresh": False,
        "system": None,
    },
    "orthogonal": {"weight": 0.5},
}

TASK_DEFAULTS: Mapping[str, Any] = {
    "builtin": None,
    "format": "head",
    "watch": False,
    "train": None,
    "eval": None,
    "holdout": None,
    "text": ["text"],
    "group": None,
    "skip_unlabelled": False,
    "skip_empty": False,
    "label": "label",
    "labels": None,
    "classes": None,
    "head": None,
    "split_by_class": None,
    "prompt": None,
    "chat": False,
    "truncate": None,
    "words": None,
    "choices": None,
    "normalize": "none",
    "answer": "answer",
    "messages": None,
    "tools": None,
    "replies": "last",
    "metric": "f1",
    "max_new_tokens": 32,
    "stop": None,
    "cut_answers": False,
    "decoding": {},
}

SOURCE_DEFAULTS: Mapping[str, Any] = {
    **dict.fromkeys(("path", "builtin", "hub", "rows", "config", "revision", "split")),
    **dict.fromkeys(("separator", "quotes", "encoding", "header", "columns", "sheet")),
    "where": None,
    "limit": None,
    "sample": "stratified",
}


def without_defaults(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` without those that equal their format 1 defaults.

    Args:
        settings: Plain values, by name.
        defaults: One of this module's tables. A setting that the table lacks is always kept.
    """
    return {
        key: value
        for key, value in settings.items()
        if key not in defaults or value != defaults[key]
    }
