"""`curlora.watch`: see what a model forgets while the user's own Trainer trains it."""

from functools import partial
from pathlib import Path
from typing import Any

from curlora.analysis.diff_results import SLIGHT_DRIFT
from curlora.api.diff import File, as_experiment
from curlora.api.report import save
from curlora.callbacks.live import LiveModel, require_count, require_size
from curlora.callbacks.recorder import Recorder
from curlora.callbacks.watcher import Settings, Watcher
from curlora.errors import InputError
from curlora.report.diff import describe_model, focus, recommendation
from curlora.report.report import Report
from curlora.store.folder import RunFolder
from curlora.store.types import DiffInfo
from curlora.suite.checks import CHECKS
from curlora.suite.choosing import PROMPTS, Selection

_WRITTEN = ("results.json", "report.html")
_CHECKS = ("facts", "stopping", "no_repetition")
_FEWEST_PROMPTS, _MOST_PROMPTS, _ROWS_A_PROMPT = 8, 100, 100


def watch(
    trainer: Any,
    every: int | None = None,
    tokenizer: Any = None,
    *,
    max_drift: float = SLIGHT_DRIFT,
    stop: bool = False,
    prompts: File | None = None,
    limit: int | None = None,
    out: File | None = None,
) -> Watcher:
    """Make a trainer measure drift from the base model, and a few checks. Call it before `train`.

    The figures are logged under `forgetting/`. The weights are the same as without it.

    Args:
        trainer: A Transformers `Trainer`, or a subclass such as TRL's `SFTTrainer` or `DPOTrainer`.
        every: Measure everything after each so many steps. By default it measures up to ten
            times, as much as a tenth of the training time allows.
        tokenizer: The model's. By default the trainer's `processing_class`.
        max_drift: Warn when drift first passes this, and name the last checkpoint within it.
        stop: Also end the training then.
        prompts: A file of prompts to measure drift on, in place of the built-in ones.
        limit: The most prompts, and rows of each check. By default one for each 100 rows that
            will be trained on, from 8 to 100.
        out: The folder for `curlora report` and `curlora gate`. By default `forgetting`, in the
            trainer's `output_dir`.
    Returns:
        The callback. After training, its `last_within_limit` is that checkpoint's path, or None.
    """
    require_count("watch", every=every, limit=limit)
    require_size("watch", max_drift=max_drift)
    live, recorder = LiveModel(trainer, tokenizer, "watch"), None
    # The Trainer pushes all of its folder to the Hub, but for names that start with "_".
    default = Path(trainer.args.output_dir, "_" * trainer.args.push_to_hub + "forgetting")
    folder = RunFolder(Path(out or default).expanduser())
    if trainer.is_world_process_zero():
        earlier = _earlier_watch(folder)
        planned = live.planned_steps * live.rows_a_step // _ROWS_A_PROMPT
        # A run that is resumed with more steps must be asked the same prompts as before.
        resumable = earlier and earlier.locations and len(earlier.sources[0].prompts)
        limit = limit or resumable or min(max(planned, _FEWEST_PROMPTS), _MOST_PROMPTS)
        info = DiffInfo(base=live.base.name, max_drift=max_drift)
        chosen = _select(live, info, Path(prompts).expanduser() if prompts else None, limit)
        # By its weights alone, as training rewrites a model's configuration and its tokenizer.
        files = live.base.files(live.base.weights_digest())
        name = Path(trainer.args.output_dir).resolve().name
        recorder = Recorder(live, files, chosen, as_experiment(name, files, chosen), folder)
    conclude = partial(_conclude, folder, live)
    watcher = Watcher(live, recorder, Settings(every, max_drift, stop), conclude)
    trainer.remove_callback(Watcher)  # a notebook's cell may be run twice
    trainer.add_callback(watcher)
    return watcher


def _earlier_watch(folder: RunFolder) -> DiffInfo | None:
    """Return what an earlier `watch` recorded in a folder, and refuse one that has other files."""
    info = (manifest := folder.manifest()) and manifest.diff
    if info and info.max_drift is not None:
        return info
    is_taken = any((folder.path / name).exists() for name in _WRITTEN)
    if manifest or is_taken or folder.path.is_file():
        raise InputError(f"watch: {folder.path} holds other results. Give another `out`.")
    return None


def _select(live: LiveModel, info: DiffInfo, prompts: Path | None, limit: int) -> Selection:
    chosen = Selection(live.tokenizer, live.is_chat, info, limit)
    chosen.add_prompts(prompts)
    if PROMPTS not in chosen.inputs.drift:
        raise InputError(
            "watch: the model has no room for any prompt and an answer. Give shorter `prompts`."
        )
    for name in _CHECKS:
        chosen.add_check(CHECKS[name])
    for notice in chosen.notices:
        live.say(notice)
    return chosen


def _conclude(folder: RunFolder, live: LiveModel) -> Path | None:
    """Write the report, say how the run ended, and return the last checkpoint within the limit."""
    save(report := Report(folder.read(), [folder.path]), folder.path)
    diff, info = report.results.diff, report.manifest.diff
    assert diff and info
    live.say(describe_model(diff, focus(diff)))
    live.say(f"{recommendation(diff, info)} See {folder.path / 'report.html'}")
    return Path(info.locations[diff.recommended]) if diff.recommended else None
