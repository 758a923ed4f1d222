"""The experiment file, key by key."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from curlora.experiment.base import Count, NotNegative, OneOrMore, Seed, Settings, as_list, mistake
from curlora.experiment.methods import MethodEntry
from curlora.experiment.perplexity import Perplexity
from curlora.experiment.sources import Portion
from curlora.experiment.tasks import Task, with_builtin
from curlora.experiment.training import Training

DEFAULT_METHODS = ("frozen", "probe", "lora", "curlora")


class ModelSettings(Settings):
    shorthand = "name"

    name: Annotated[str, Field(min_length=1)]
    """A Hub id, or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is bfloat16 on a GPU that has it, and float32 elsewhere."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Hold the frozen weights as bitsandbytes does, for QLoRA and QCURLoRA."""
    device_map: Literal["auto", "balanced", "sequential"] | None = None
    """Let Accelerate spread the model over several GPUs."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""


def _texts(value: Any) -> Any:
    return [] if value is None else as_list(value)


class ExperimentFile(Settings):
    note: str | None = None
    """A few words to show with the results."""
    model: ModelSettings
    methods: Annotated[list[MethodEntry], OneOrMore, Field(min_length=1)] = [
        MethodEntry.model_validate(adapter) for adapter in DEFAULT_METHODS
    ]
    seeds: Annotated[list[Seed], OneOrMore, Field(min_length=1)] = [0]
    orders: Literal["all"] | Count | Annotated[list[list[str]], Field(min_length=1)] = 1
    """The task orders to run: all of them, a number of them, or a list."""
    data_seed: Seed = 0
    """Decides which rows a `limit` keeps, so that every run is scored on the same ones."""
    dev: Portion | None = None
    """Training rows to hold out of each task, for choosing settings: a share, or a number."""
    select: Literal["average_score", "learning_score"] | None = None
    """The metric, on the `dev` rows, by which the best method of each sweep is picked."""
    training: Training = Training()
    tasks: Annotated[
        list[Annotated[Task, BeforeValidator(with_builtin)]], OneOrMore, Field(min_length=1)
    ]
    perplexity: Annotated[list[Perplexity], BeforeValidator(_texts)] = [Perplexity()]
    """A text, several, or null for none."""
    store_text: bool = True
    """Keep the evaluation rows' texts in the run folder, for the report to quote."""
    keep_weights: Literal["all", "last"] = "all"
    """Keep every stage's weights, or only each run's latest."""
    checkpoint_seconds: NotNegative = 180.0
    """How often training is saved, besides at the end of each task."""
    published: Literal["gpt2-large", "mistral-7b"] | None = None
    """The paper's table to show beside the results."""

    @model_validator(mode="after")
    def _select_on_held_out_rows(self) -> Self:
        if self.select and self.dev is None:
            raise mistake("needs rows to choose on. Hold some out, as with `dev: 0.2`.", "select")
        return self

    @model_validator(mode="after")
    def _refuse_repeats(self) -> Self:
        listed: dict[str, list[Any]] = {
            "seeds": self.seeds,
            "tasks": [task.name for task in self.tasks],
            "perplexity": [text.title for text in self.perplexity],
        }
        for key, values in listed.items():
            for index, value in enumerate(values):
                if value in values[:index]:
                    remedy = "Remove one." if key == "seeds" else "Give each its own `name`."
                    raise mistake(f'"{value}" is there twice. {remedy}', key)
        return self
