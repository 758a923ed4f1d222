"""Measure forgetting between the steps of a user's Trainer, log it, and warn or stop at a limit."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import Trainer, TrainerCallback

from curlora.callbacks.live import LiveModel
from curlora.callbacks.recorder import Recorder
from curlora.callbacks.schedule import Allowance, is_mark
from curlora.errors import InputError, StorageError
from curlora.model.tensors import is_out_of_memory

_KL = "forgetting/kl"
_UNCHANGED = 1e-5  # the base's log-probabilities are rounded, which gives a hundredth of this


class Settings(NamedTuple):
    """The arguments of `watch` that have these names."""

    every: int | None
    max_drift: float
    stop: bool


class Watcher(TrainerCallback):
    """Measures at the start, at marks, at each checkpoint that is saved, and at the end.

    Only the first process measures and writes. The others learn from it whether to stop.
    """

    last_within_limit: Path | None = None
    """Once training has ended, the last checkpoint on disk that is within `max_drift`."""

    def __init__(
        self,
        live: LiveModel,
        recorder: Recorder | None,
        settings: Settings,
        conclude: Callable[[], Path | None],
    ) -> None:
        self._live, self._recorder, self._settings = live, recorder, settings
        self._say, self._conclude = live.progress.say, conclude

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._live.begin()
        self._first, self._has_begun, self._is_beyond = state.global_step, False, False
        self._allowance = Allowance(self._recorder.seconds if self._recorder else 0)
        if self._recorder and not self._recorder.begin(state.global_step):
            self._say("watch: the earlier figures were for another base or prompts, and are gone.")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Measure the start here, as by now every tracker has had its `on_train_begin`."""
        is_start, self._has_begun = not self._has_begun, True
        if is_start and self._recorder and not self._recorder.has(state.global_step):
            figures = self._measure(in_full=False)
            if figures.get(_KL, math.inf) < _UNCHANGED:
                self._log(self._recorder.figures(0) | figures)
            else:
                self._log(self._measure(in_full=True))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        every = self._settings.every
        if control.should_training_stop or not is_mark(state.global_step, state.max_steps, every):
            return
        if every or self._affords(in_full=True):
            self._log(self._measure(in_full=True))
        elif self._settings.stop or self._affords(in_full=False):
            self._log(self._measure(in_full=False))
        self._stop_if_beyond(control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if recorder := self._recorder:
            if not recorder.has(step := state.global_step):
                in_full = control.should_training_stop or self._affords(in_full=True)
                self._log(self._measure(in_full=in_full))
            if recorder.has(step):
                with self._sparing_the_run():
                    recorder.name_after(Path(args.output_dir, f"checkpoint-{step}"))
        self._stop_if_beyond(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Measure the end here, as some trackers close in `on_train_end`."""
        if control.should_training_stop:
            self._measure_end()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        best = state.best_model_checkpoint if args.load_best_model_at_end else None
        if best and Path(best).name != f"checkpoint-{state.global_step}":
            self._measure(in_full=True, title="best-model")
        else:
            self._measure_end()
        if self._recorder:
            with self._sparing_the_run():
                self._recorder.finish()
                self.last_within_limit = self._conclude()

    def _measure_end(self) -> None:
        if self._recorder and not self._recorder.has(self._step, in_full=True):
            self._log(self._measure(in_full=True))

    @property
    def _step(self) -> int:
        return int(self._live.trainer.state.global_step)

    def _affords(self, *, in_full: bool) -> bool:
        left = max(1, self._live.trainer.state.max_steps - self._first)
        return self._allowance.covers(max(1, self._step - self._first) / left, in_full=in_full)

    def _measure(self, *, in_full: bool, title: str | None = None) -> dict[str, float]:
        """Measure, and say so the first time that drift is beyond the limit."""
        if not self._recorder:
            return {}
        with self._sparing_the_run(), self._allowance.spending(in_full=in_full):
            figures = self._recorder.measure(self._step, in_full=in_full, title=title)
            limit, drift = self._settings.max_drift, figures.get(_KL, math.inf)
            if drift > limit and not self._is_beyond:
                what = (
                    f"drift is {drift:.3g}, above {limit}" if figures else "outputs are not finite"
                )
                self._say(f"watch: at step {self._step}, the model's {what}.")
                self._is_beyond = True
            return figures
        return {}

    def _log(self, figures: dict[str, float]) -> None:
        if figures:
            trainer = self._live.trainer
            is_due = trainer.control.should_log
            # TRL's own `log` would use up its running means, and any `log` clears the flag.
            Trainer.log(trainer, figures)
            trainer.control.should_log = is_due

    def _stop_if_beyond(self, control: Any) -> None:
        if self._settings.stop and not control.should_training_stop:
            accelerator = self._live.trainer.accelerator
            votes = torch.tensor(float(self._is_beyond), device=accelerator.device)
            if accelerator.reduce(votes, "sum").item():
                self._say("watch: stopping.")
                control.should_training_stop = True

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        """A full disk or a lack of memory costs one measurement, and not the user's training."""
        try:
            yield
        except (StorageError, InputError, RuntimeError, MemoryError) as error:
            if not (isinstance(error, StorageError | InputError) or is_out_of_memory(error)):
                raise
            reason = str(error).partition("\n")[0]
            self._say(f"watch: step {self._step} is not recorded, and training goes on. {reason}")
