"""Load a base model once, and put one adapter after another on it."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from curlora.adapter.checks import OtherBaseError
from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.checkpoints.snapshots import Snapshot
from curlora.data.fingerprints import FileStamps
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.model.backbone import Backbone
from curlora.model.hardware import choose_device, choose_dtype, environment
from curlora.model.head import Head
from curlora.model.learner import Adapter, Learner
from curlora.model.loading import load_model
from curlora.progress import Progress
from curlora.runtime import runtime
from curlora.store.identity import ModelIdentity
from curlora.store.manifest import ModelInfo


class SharedBase:
    """Loads a base model when it is first needed, and keeps at most one model in memory.

    Args:
        files: The base model.
        device: The value of `--device`.
        template: A chat template to use if the base model has none.
    """

    def __init__(self, files: ModelFiles, device: str, template: str | None = None) -> None:
        self.files = files
        self._template = template
        self.device = choose_device(device)
        self.dtype = choose_dtype(files.settings.dtype, self.device)
        self.base_stamps = FileStamps.of(files.folder)
        self._has_loaded = False

    @cached_property
    def model(self) -> Backbone:
        """The base model. It is loaded again if another model has taken its place."""
        return self.load_model(self.files)

    def load_model(self, files: ModelFiles, tokenizer: Any = None) -> Backbone:
        """Free the cached base model, then load and return the model in `files`.

        The base model is loaded again when it is next needed.

        Args:
            files: The model to load.
            tokenizer: A tokenizer to use instead of the one in `files`.
        """
        self.free_model()
        self._has_loaded = True
        model = load_model(files, self.device, self.dtype, tokenizer)
        if files is self.files:
            self.base_stamps.require_unchanged()
        return model

    def free_model(self) -> None:
        """Release the base model's memory."""
        vars(self).pop("model", None)
        if self._has_loaded:
            gc.collect()  # hooks tie a network into reference cycles

    def load_and_announce(self, progress: Progress, where: str | None = None) -> None:
        """Load the base model, and tell the user where and how it will run.

        Args:
            progress: Shows the messages.
            where: The device's name, if the work is done on other machines.
        """
        settings = self.files.settings
        processes = runtime().world_size
        precision = " and ".join(filter(None, [self.dtype, settings.quantize]))
        copies = f", in each of {processes} processes" if processes > 1 else ""
        where = where or self.environment()["device"]
        progress.say(f"Loading {settings.name} on {where}, in {precision}{copies}")
        if not (self.model.packs or self.files.encoder):
            progress.say(
                "Batches are padded, which is slower: packing is not proven for "
                f"{self.files.config.get('model_type')} models."
            )

    @cached_property
    def tokenizer(self) -> ModelTokenizer:
        """The base model's tokenizer, with its end tokens and its template's arguments."""
        pretrained = self.model.tokenizer
        pretrained.chat_template = pretrained.chat_template or self._template
        return ModelTokenizer.of(pretrained, self.files, self.model.network)

    @cached_property
    def identity(self) -> ModelIdentity:
        """The revision and precision that decide what the base model computes."""
        settings = self.files.settings
        revision = self.files.revision()
        self.base_stamps.require_unchanged()
        return ModelIdentity(revision, self.dtype, settings.quantize, settings.pooling)

    def model_info(self, run_folder: Path) -> ModelInfo:
        """Return the base model's manifest record, with any path relative to `run_folder`."""
        files = self.files
        return ModelInfo(
            name=files.settings.name,
            revision=self.identity.revision,
            dtype=self.dtype,
            folder=files.folder and os.path.relpath(files.folder, run_folder),
            settings=files.settings.model_dump(exclude_defaults=True, exclude={"name"}),
        )

    def environment(self) -> dict[str, str]:
        """Return the library versions and the device that the model runs on, by name."""
        return environment(self.device)

    @contextmanager
    def restored(self, snapshot: Snapshot, seed: int = 0) -> Iterator[Learner]:
        """Yield the base model as a `Learner` with a snapshot's adapter and heads loaded.

        `seed` becomes the learner's seed. The adapter is removed when the context ends.
        """
        attach = partial(snapshot.attach, seed=seed)
        with self.adapted(attach, changes_model=snapshot.kind != "frozen") as learner:
            initial_heads = dict(learner.heads)
            try:
                snapshot.restore(learner)
            except OtherBaseError as error:
                raise InputError(str(error)) from None
            learner.heads = initial_heads | learner.heads
            yield learner

    @contextmanager
    def adapted(
        self, attach: Callable[[Backbone], Adapter], *, changes_model: bool
    ) -> Iterator[Learner]:
        """Attach an adapter to the base model, and yield the two as a `Learner`.

        When the context ends, the adapter is removed. If it may have altered the base weights, the
        model is dropped instead, to be loaded again.

        Args:
            attach: Given the model, attaches the adapter and returns it.
            changes_model: False if only heads will train.
        """
        model = self.model
        adapter = None
        try:
            adapter = attach(model)
            heads = self._initial_heads(model)
            yield Learner(adapter.model, adapter, adapter.seed, heads, changes_model)
        finally:
            if adapter is None or adapter.alters_base_weights:
                del self.model  # the next use loads it again
            else:
                adapter.remove()

    def _initial_heads(self, model: Backbone) -> dict[str, Head]:
        """Return the classification heads that every learner starts with."""
        return {}
