"""Have a local model answer several requests at once, and take each as it becomes ready."""

from curlora.model.continuous_batch import ContinuousBatch, Generation
from curlora.model.language_model import LanguageModel
from curlora.model.tensors import is_out_of_memory
from curlora.runtime import runtime
from curlora.targets.local import LocalTarget
from curlora.targets.target import Reply, ReplyRequest
from curlora.tasks.open_prompts import OpenPromptTask


class ReplyBatch:
    """Gives the replies that `LocalTarget.generate` would, from one continuous batch if it can.

    Args:
        target: The model. It is not loaded before there is a request to finish.
    """

    def __init__(self, target: LocalTarget) -> None:
        self._target = target
        self._requests: dict[str, ReplyRequest] = {}
        self._started: dict[Generation, tuple[str, OpenPromptTask]] = {}
        self._batch: ContinuousBatch | None = None
        # Transformers applies a model's own decoding settings, and ranks share out each request.
        self._is_one_by_one = bool(target.serving.settings.decoding) or runtime().world_size > 1

    def add(self, name: str, request: ReplyRequest) -> None:
        """Queue a request, under a name that no other unfinished request has."""
        self._requests[name] = request

    def finish_one(self) -> tuple[str, list[Reply]]:
        """Generate until one of the requests is complete, and return its name and its replies."""
        with self._target.learner() as learner:
            if learner.language_model.packs and not self._is_one_by_one:
                try:
                    return self._finish_in_batch(learner.language_model)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self._is_one_by_one = True  # `generate` halves a batch until it fits
                    self._batch = None
        name = next(iter(self._requests))
        prompts, max_tokens, stop, thinking = self._requests.pop(name)
        replies = self._target.generate(
            prompts, max_tokens=max_tokens, stop=stop, thinking=thinking
        )
        return name, replies

    def _finish_in_batch(self, model: LanguageModel) -> tuple[str, list[Reply]]:
        """Put the new requests into the continuous batch, and finish one of all that it holds."""
        target = self._target
        self._batch = self._batch or ContinuousBatch(model)
        started = {name for name, _ in self._started.values()}
        for name, request in self._requests.items():
            if name not in started:
                task = target.task_for(request)
                prompts = [row.tokens for row in task.encoded(task.data.eval)]
                ends = target.end_tokens(task)
                generation = Generation(prompts, request.max_tokens, ends, task.data.task.stops)
                self._started[generation] = name, task
                self._batch.add(generation)
        finished = self._batch.finish_one()
        name, task = self._started.pop(finished)
        return name, target.read(task, finished.outputs, self._requests.pop(name).thinking)
