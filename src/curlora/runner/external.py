"""Score a series of models or PEFT adapters that were trained elsewhere."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME

from curlora.config import Method
from curlora.data.hub import HubError, fetch_file
from curlora.data.model_files import ModelFiles, find_model
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.model.learner import Learner
from curlora.model.loading import load_model, quiet_libraries
from curlora.model.tensors import DivergedError
from curlora.runner.execution import Executor
from curlora.runner.keys import Planner
from curlora.runner.resources import RunResources
from curlora.runner.scoring import Scorer
from curlora.runner.session import Session
from curlora.store.types import RunInfo


@dataclass(frozen=True)
class Checkpoint:
    """An adapter for the experiment's model, or a whole model with the same vocabulary."""

    title: str
    digest: str
    method: Method
    files: ModelFiles | None = None

    @contextmanager
    def learner(self, bench: RunResources) -> Iterator[Learner]:
        # With the base model's tokenizer, so that every stage is shown the same tokens.
        if self.files:
            tokenizer = bench.model.tokenizer
            del bench.model
            bench.model = load_model(self.files, bench.device, bench.dtype, tokenizer)
        try:
            with bench.learner(self.method, seed=0) as learner:
                yield learner
        except InputError as error:
            raise InputError(f"checkpoint {self.title}: {error}") from None
        finally:
            if self.files:
                del bench.model


@contextmanager
def scored_checkpoints(
    session: Session, names: Sequence[str], device: str, overwrite: bool
) -> Iterator[None]:
    """Score them, and hold the folder for as long as the caller needs it."""
    with quiet_libraries():
        executor = Executor(device)
        bench = session.workbench(executor)
        [method] = session.experiment.methods
        titled = zip(names, _titles(names), strict=True)
        series = [_find(name, title, method, bench) for name, title in titled]
        info = _plan(bench, method, series)
        with session.holding(bench, executor, [info], overwrite):
            base = Checkpoint("the base model", "", method)
            try:
                for stage, each in zip(session.folder.stages(info), [base, *series], strict=True):
                    if stage.is_evaluated():
                        continue
                    with each.learner(bench) as learner:
                        tasks, texts = bench.tasks(method), session.experiment.file.store_text
                        scorer = Scorer(bench, learner, tasks, session.progress, each.title, texts)
                        scorer.evaluate(stage, lambda _: nullcontext())
                info.status = "done"
            except DivergedError as error:
                info.status, info.problem = "diverged", f"{each.title}: {error}"
            session.folder.write_run_info(info)
            yield


def _titles(names: Sequence[str]) -> list[str]:
    """As few of the paths' last parts as tell them apart."""
    parts = [Path(name).absolute().parts if Path(name).is_dir() else (name,) for name in names]
    for depth in range(1, max(map(len, parts)) + 1):
        titles = ["/".join(each[-depth:]) for each in parts]
        if len(set(titles)) == len(titles):
            return titles
    raise InputError("A checkpoint is given twice. Give each once.")


def _find(name: str, title: str, method: Method, bench: RunResources) -> Checkpoint:
    folder = Path(name).expanduser()
    if not folder.is_dir() and name.count("/") == 1 and not name.startswith((".", "/", "~")):
        with suppress(HubError):  # then it is no adapter, and `find_model` says what else is wrong
            commit = fetch_file(name, CONFIG_NAME).parent.name
            folder = fetch_file(name, SAFETENSORS_WEIGHTS_NAME, revision=commit).parent
    if (folder / CONFIG_NAME).is_file():
        adapted = replace(method, adapter="peft", start_from=folder)
        start = bench.starting_point(adapted)
        assert start
        return Checkpoint(title, start.digest, adapted)
    settings = bench.files.settings.model_copy(update={"name": name, "revision": None})
    files = find_model(settings, Path())
    own, base = files.tokenizer(), bench.model.raw_tokenizer.get_vocab()
    if own and not base.items() <= own.get_vocab().items():
        raise InputError(
            f"checkpoint {name}: its vocabulary is not that of {bench.files.settings.name}, so the "
            "two cannot be compared. Set `model` to the one that it was trained from."
        )
    return Checkpoint(title, files.revision(), method, files)


def _plan(bench: RunResources, method: Method, series: list[Checkpoint]) -> RunInfo:
    planner, changed = Planner(bench), replace(method, adapter="peft")
    tasks = [name for name, data in bench.inputs.tasks.items() if not data.task.watch]
    stages = []
    for number, each in enumerate(series):
        stage = planner.evaluations(changed, digest(bench.model_key, each.digest), [], True)
        stage.title, stage.tasks = each.title, tasks[number : number + 1]
        stage.identity = {f"checkpoint {number + 1}": f"{each.title} ({each.digest[:12]})"}
        stages.append(stage)
    return RunInfo(
        id="checkpoints",
        method="checkpoints",
        seed=0,
        tasks=tasks,
        settings=method.settings() | {"adapter": "checkpoints"},
        initial=planner.evaluations(method, bench.model_key, [], every_text=True),
        stages=stages,
    )
