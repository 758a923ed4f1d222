"""The benchmark's loop, and the schedule that it follows. Start reading here."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack

from curlora.config import Method, Run
from curlora.config.user_code.tracebacks import showing_users_errors
from curlora.experiment.runner.resources import RunResources
from curlora.model.learner import Learner
from curlora.store.measurements import EvalItem
from curlora.store.run_records import BARE, PlannedStage, RunInfo, Traits
from curlora.store.writer import RunWriter
from curlora.tasks.evaluator import Evaluator


def run_protocol(
    plan: RunInfo, weights: "WeightSource", evaluator: Evaluator, writer: RunWriter
) -> Iterator[int]:
    """Train and evaluate one run. Stored work is skipped, so calling again resumes.

    Args:
        plan: What each stage trains and measures.
        weights: Gives the model as it is after each stage.
        evaluator: Measures it.
        writer: Stores the results, and knows which are stored already.
    Yields:
        Each stage's number, from 1, once the folder holds all of it.
    """

    def measure(stage: int, items: list[EvalItem]) -> None:
        """Run and store each of a stage's evaluations that the run folder lacks."""
        for item in writer.missing(stage, items):
            with weights.load(stage, item.task) as learner:
                result = evaluator.run(learner, item)
            writer.write(stage, item, result)

    # 1. Measure the untrained model: with any `start_from`, and also without it.
    measure(BARE, plan.bare.items)
    measure(0, plan.initial.items)
    writer.finish(0)
    for stage, planned in enumerate(plan.stages, start=1):
        # 2. Train the next task.
        if not writer.is_trained(stage):
            weights.train(stage)
        # 3. Score it.
        measure(stage, planned.new_tasks)
        # 4. Score every other task that can be scored.
        measure(stage, planned.other_tasks)
        # 5. Measure perplexity: after the last stage, or after each if asked.
        measure(stage, planned.texts)
        writer.finish(stage)
        yield stage


class WeightSource(ExitStack):
    """Where each stage's weights come from: `Trained`, `External` or `Stored`.

    Use it as a context manager. On leaving, it takes its adapter off the shared model.
    """

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[Hashable, Learner] = {}

    def train(self, stage: int) -> None:
        """Train and store the weights of `stage`. Sources of existing weights do nothing."""

    @abstractmethod
    def load(self, stage: int, task: str | None) -> AbstractContextManager[Learner]:
        """Return a context that yields the model with the weights that score a task at a stage.

        Args:
            stage: The stage's number. 0 is before training.
            task: The task to score, or None for a text. It matters under `isolated`.
        Returns:
            A context that yields the learner.
        """

    def _keep_open(
        self, name: Hashable, open_learner: Callable[[], AbstractContextManager[Learner]]
    ) -> Learner:
        """Return the learner cached under `name`, opening it with `open_learner` if necessary.

        Only one learner is open at a time. Any other is closed first, to free its model.
        """
        if name not in self._open:
            self.close()
            self._open[name] = self.enter_context(open_learner())
            self.callback(self._open.clear)
        return self._open[name]


def plan_run(run: Run, resources: RunResources) -> RunInfo:
    """Return a run's plan: the tasks that each stage trains, its evaluations, and their keys.

    `resources` gives the experiment's tasks, texts and model.
    """
    method = run.method
    keys = resources.keys
    strategy = resources.strategy(method)
    saved = resources.starting_point(method)
    start = saved.digest if saved else None
    key = keys.start(start)
    trained: list[str] = []
    stages = [plan_evaluations(resources, method, key, trained, every_text=True)]
    with showing_users_errors():
        planned = strategy.stages(run.tasks)
    for tasks in planned:
        key, identity = keys.stage(key, run, tasks, start)
        trained += tasks
        is_last = len(trained) == len(run.tasks)
        stage = plan_evaluations(resources, method, key, trained, every_text=is_last)
        stage.tasks = tasks
        stage.identity = identity
        stages.append(stage)
    if not strategy.has_own_scoring:
        _plan_upcoming(resources, method, stages)
    bare = plan_evaluations(resources, method, keys.model, [], every_text=True)
    return RunInfo(
        id=run.id,
        method=method.name,
        seed=run.seed,
        order=run.order,
        position=run.position,
        tasks=list(run.tasks),
        family=method.family,
        swept=method.swept,
        settings=method.settings(),
        own_scoring=strategy.has_own_scoring,
        initial=stages[0],
        stages=stages[1:],
        bare=bare if saved else PlannedStage(tasks=[]),
    )


def _plan_upcoming(resources: RunResources, method: Method, stages: list[PlannedStage]) -> None:
    """Plan to score the last task before it is trained, if its head has some of its classes.

    That shows whether this month's classifier is better than last month's, on this month's rows.
    """
    inputs = resources.inputs
    *earlier, last = stages
    if Traits.of(method.settings()).is_isolated or len(last.tasks) != 1:
        return
    data = inputs.tasks[last.tasks[0]]
    if not data.task.spec.has_head or ("upcoming", data.name) in inputs.unscorable:
        return
    trained = [inputs.tasks[name] for stage in earlier for name in stage.tasks]
    same_head = (each for each in trained if each.task.head_name == data.task.head_name)
    if any(each.train.counts.keys() & data.eval.counts.keys() for each in same_head):
        before = earlier[-1]
        before.upcoming[data.name] = resources.keys.split(before.key, method, data.name, "eval")


def plan_evaluations(
    resources: RunResources, method: Method, key: str, trained: Collection[str], every_text: bool
) -> PlannedStage:
    """Return a `PlannedStage` listing the scores and perplexities to measure with given weights.

    Args:
        resources: The experiment's tasks and texts, and their keys.
        method: The method that the weights belong to.
        key: The weights' key.
        trained: The tasks trained so far. A task with a head is scored once that head is trained,
            or from the start if the model is a classifier that has its classes.
        every_text: Measure all texts, and not only those with `after_each_task`.
    """
    inputs, keys = resources.inputs, resources.keys
    stage = PlannedStage(tasks=[], key=key)
    # A control's language model is the base model, whose evaluations all runs share.
    model_key = key if method.spec.changes_model else keys.model
    heads = {inputs.continued_head, *(inputs.tasks[name].task.head_name for name in trained)}
    for name, data in inputs.tasks.items():
        task = data.task
        is_watched = task.watch and task.head_name in heads
        if task.spec.has_head and not (name in trained or is_watched or inputs.is_known(name)):
            continue
        weights_key = key if task.spec.has_head else model_key
        stage.scores[name] = keys.split(weights_key, method, name, "eval")
        if data.dev:
            stage.dev[name] = keys.split(weights_key, method, name, "dev")
        if inputs.refits_heads and task.spec.has_head and name in trained:
            stage.refit[name] = keys.refit(model_key, method, name)
    for name, text in inputs.texts.items():
        if every_text or text.settings.after_each_task:
            stage.perplexity[name] = keys.text(model_key, name)
    unscorable = inputs.unscorable
    for item in stage.items:
        if (item.kind, item.name) in unscorable:
            stage.drop(item)
    return stage
