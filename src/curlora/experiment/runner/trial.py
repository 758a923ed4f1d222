"""Try users' own methods on tiny batches of their tasks, for `curlora check`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from curlora.config import Method
from curlora.config.user_code.tracebacks import showing_users_errors
from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.experiment.methods.strategies.base import Combined, Strategy
from curlora.experiment.runner.resources import RunResources
from curlora.experiment.runner.trained import begin_stage
from curlora.model.learner import Learner
from curlora.model.loading import quiet_libraries
from curlora.model.tensors import DivergedError
from curlora.progress import Progress
from curlora.training.step import Batch
from curlora.training.trainer import GradientDescent

_STAGES = 2  # since most strategies do nothing in the first
_STEPS = 2
_ROWS = 2


def try_methods(
    methods: Sequence[Method], order: list[str], files: ModelFiles, inputs: Inputs
) -> list[str]:
    """Load the model, train each method for a few steps, and return notices of what is odd.

    Raises `InputError` if a method cannot be trained, with the traceback of any user's code.

    Args:
        methods: Methods with an adapter or a strategy of the user's own.
        order: The names of the tasks, in the order of training.
        files: The model.
        inputs: The experiment's tasks.
    """
    with quiet_libraries():
        resources = RunResources(files, inputs, "auto")
        notices = resources.validate_methods(methods)
        for method in methods:
            try:
                with showing_users_errors():
                    notices += _try_training(_tiny(method), order, resources)
            except (InputError, DivergedError) as error:
                raise InputError(f"method {method.name}: {error}") from None
    names = ", ".join(method.name for method in methods)
    return [f"Tried on the model, for a few tiny steps: {names}.", *notices]


def _tiny(method: Method) -> Method:
    """Return the method with tiny batches, and without the built-in strategies, which take long."""
    training = {
        task: settings.model_copy(update={"batch_size": _ROWS})
        for task, settings in method.training.items()
    }
    return replace(method, training=training, strategies=tuple(method.plug_ins))


def _try_training(method: Method, order: list[str], resources: RunResources) -> Iterator[str]:
    """Call every hook of a method's strategies over the first stages, and yield notices."""
    by_name = resources.tasks(method)
    strategy = _Watched(resources.strategy(method).parts)
    stages = [[by_name[name] for name in names] for names in strategy.stages(order)[:_STAGES]]
    with resources.learner(method, seed=0) as learner:
        strategy.begin(learner)
        for number, tasks in enumerate(stages):
            earlier = [task for stage in stages[:number] for task in stage]
            begin_stage(learner, strategy, tasks, earlier, Progress())
            trainer = GradientDescent(learner, tasks, strategy)
            for _ in range(min(_STEPS, trainer.steps)):
                trainer.step()
            trainer.check()
            strategy.after_stage(learner, tasks)
            with strategy.scoring(learner, tasks[0]):
                strategy.stored_parameters(learner)
    for name, value in strategy.saved_state().items():
        if not isinstance(value, Tensor):
            raise InputError(
                f"`self.state` can save only tensors, and {name} is a {type(value).__name__}."
            )
    for name, has_gradient in strategy.has_gradient.items():
        if not has_gradient:
            yield f"{method.name}: its loss `{name}` has no gradient, so it is only logged."


class _Watched(Combined):
    """A method's strategies, which note whether each of their loss terms ever has a gradient."""

    def __init__(self, parts: dict[str, Strategy]) -> None:
        super().__init__(parts)
        self.has_gradient: dict[str, bool] = {}

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        """Return the strategies' loss terms, after noting which have a gradient."""
        terms = super().losses(learner, batch)
        for name, term in terms.items():
            self.has_gradient[name] = self.has_gradient.get(name, False) or term.requires_grad
        return terms
