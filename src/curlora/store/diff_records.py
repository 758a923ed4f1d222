"""What the manifest of a `diff` or a `watch` records about how the models were compared."""

from operator import not_
from typing import Literal

from pydantic import BaseModel, Field

RULES = 2
"""The version of the rules by which a diff's verdicts follow from its records."""


class Style(BaseModel):
    """The set phrases around a model's answers, such as a greeting and a sign-off."""

    openings: list[str] = []
    closings: list[str] = []


class DriftInfo(BaseModel):
    """One source that drift was measured on: a set of prompts, or a text.

    For a set of prompts, `prompts` has the last turn of each and `topics` the topic of each.
    """

    name: str
    prompts: list[str] = []
    topics: list[str] = []


class Deployment(BaseModel):
    """A GGUF file or a server, which a diff expects to equal its reference.

    Args:
        runtime: "gguf" for a file. Else "llama-server", "ollama", "vllm", or "server" for another.
        precision: How its weights are stored, such as "Q4_K_M", if that is known.
        is_quantised: Whether they are known to have fewer than 16 bits.
        size: The size of the file, in bytes.
        own_drift: For a server, the drift between two of its answers to the same prompts.
        strength: How much of the reference's adapter it shows: 1 is all of it, and 0 is none.
        not_seen: A phrase for each thing that could not be looked at.
    """

    runtime: str
    precision: str | None = None
    is_quantised: bool = False
    size: int | None = None
    own_drift: float = 0.0
    strength: float | None = None
    not_seen: list[str] = []

    @property
    def is_file(self) -> bool:
        """Whether it is a GGUF file, and not a server."""
        return self.runtime == "gguf"


class DiffInfo(BaseModel):
    """What the manifest records about a `curlora diff`.

    Args:
        base: The base model, as it was named.
        sources: What drift was measured on.
        kinds: For each task: "check", "benchmark", or "task" if the model was fine-tuned for it.
        chance: For each multiple-choice task, the score of guessing.
        adapters: The checkpoints that are adapters.
        locations: Where each checkpoint was, by name. One in memory has no entry.
        task_files: The files of `--task`, for a repair. Empty if a task has no training rows.
        max_drift: If `watch` wrote the folder, its limit.
        of_classifiers: Whether the models are classifiers, which are compared class by class.
        rules: The `RULES` of the release that measured it. Its verdicts always follow those.
        own_prompts: Whether drift was measured on the user's prompts.
        system: The system prompt under which the built-in requests were asked, if any.
        task_system: The system prompt that the rows of `--task` share, if any.
        task_style: The set phrases around the answers of `--task`.
        looks: For each built-in check, the numbers of rows after which its test could stop.
        levels: For each check with several levels of difficulty, the one that was asked.
        left_out: The parts of the `core` suite that no fine-tune was asked, each with the reason.
        deployments: If the models are GGUF files or servers, what is known of each, by name.
        load_arguments: The options that said how to load the models, for a repair.
    """

    base: str
    sources: list[DriftInfo] = []
    kinds: dict[str, Literal["check", "benchmark", "task"]] = {}
    chance: dict[str, float] = {}
    adapters: list[str] = []
    locations: dict[str, str] = {}
    task_files: list[str] = []
    max_drift: float | None = None
    of_classifiers: bool = False
    rules: int = 1
    own_prompts: bool = False
    system: str | None = None
    task_system: str | None = None
    task_style: Style = Style()
    looks: dict[str, list[int]] = {}
    levels: dict[str, str] = {}
    left_out: dict[str, str] = {}
    deployments: dict[str, Deployment] = Field({}, exclude_if=not_)
    load_arguments: list[str] = Field([], exclude_if=not_)
