"""The top-level keys of an experiment file, and its JSON Schema for editors."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, JsonValue, model_validator
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from curlora.config.base import Count, NotNegative, OneOrMore, Seed, Settings, as_list, config_error
from curlora.config.builtin import with_builtin
from curlora.config.methods import AnyMethod, MethodEntry
from curlora.config.sources import Portion, TextConfig
from curlora.config.strategies import StrategySettings
from curlora.config.tasks import TaskConfig
from curlora.config.training import TrainingConfig

DEFAULT_METHODS = ("frozen", "probe", "lora", "curlora")

MIXED = "bfloat16-mixed"


def _validate_template_arguments(arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Return `chat_template_kwargs`, or raise if it sets an argument that the task supplies."""
    for key in (
        "messages",
        "tools",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
    ):
        if key in arguments:
            raise config_error(f"cannot set `{key}`, which comes from the task. Remove it.")
    return arguments


Dtype = Literal["auto", "float32", "bfloat16", "float16", "bfloat16-mixed"]
DeviceMap = Literal["auto", "balanced", "sequential"]
TemplateArguments = Annotated[dict[str, JsonValue], AfterValidator(_validate_template_arguments)]


class ModelSettings(Settings):
    """The base model, and how to load it."""

    shorthand = "name"

    name: Annotated[str, Field(min_length=1)]
    """A Hub id, or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    dtype: Dtype = "auto"
    """`auto` is bfloat16 on a GPU that has it, and float32 elsewhere. `bfloat16-mixed` is for CPUs
    with AVX512-BF16 or AMX: only the products with frozen weights are in bfloat16."""
    quantize: Literal["4bit", "fp4", "8bit"] | None = None
    """Hold the frozen weights as bitsandbytes does, for QLoRA and QCURLoRA. `4bit` is NF4."""
    device_map: DeviceMap | None = None
    """Let Accelerate spread the model over several GPUs."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    chat_template_kwargs: TemplateArguments = {}
    """Arguments for the chat template, such as `enable_thinking: false`."""
    pooling: Literal["cls", "mean"] | None = None
    """What an encoder's head reads: the first token, or the mean. By default as its makers do."""
    new_head: bool = False
    """Leave out a fine-tuned classifier's head and classes. By default the first task goes on."""

    @model_validator(mode="after")
    def _refuse_quantized_mixed_precision(self) -> Self:
        if self.dtype == MIXED and self.quantize:
            raise config_error(f"`dtype: {MIXED}` does not work with `quantize`. Remove one.")
        return self


def _as_list_or_empty(value: Any) -> Any:
    return [] if value is None else as_list(value)


class ExperimentFile(Settings):
    """An experiment: a base model, the tasks to train in turn, and the methods to compare."""

    note: str | None = None
    """A few words to show with the results."""
    model: ModelSettings
    methods: Annotated[list[AnyMethod], OneOrMore, Field(min_length=1)] = [
        MethodEntry.model_validate(adapter) for adapter in DEFAULT_METHODS
    ]
    only: Annotated[list[str], OneOrMore] = []
    """Run only the methods with these names, as `--method` does. By default all."""
    seeds: Annotated[list[Seed], OneOrMore, Field(min_length=1)] = [0]
    orders: Literal["all"] | Count | Annotated[list[list[str]], Field(min_length=1)] = 1
    """The task orders to run: all of them, a number of them, or a list."""
    data_seed: Seed = 0
    """Decides which rows a `limit` keeps, so that every run is scored on the same ones."""
    dev: Portion | None = None
    """Training rows to hold out of each task, for choosing settings: a share, or a number."""
    select: Literal["average_score", "learning_score"] | None = None
    """The metric, on the `dev` rows, by which the best method of each sweep is picked."""
    training: TrainingConfig = TrainingConfig()
    tasks: Annotated[
        list[Annotated[TaskConfig, BeforeValidator(with_builtin)]], OneOrMore, Field(min_length=1)
    ]
    perplexity: Annotated[list[TextConfig], BeforeValidator(_as_list_or_empty)] = [TextConfig()]
    """A text, several, or null for none."""
    refit_heads: bool = False
    """Also fit a new head at each stage, to tell what the head lost from what the model lost."""
    store_text: bool = True
    """Keep the evaluation rows' texts in the run folder, for the report to quote."""
    keep_weights: Literal["all", "last"] = "all"
    """Keep every stage's weights, or only each run's latest."""
    checkpoint_seconds: NotNegative = 180.0
    """How often training is saved, besides at the end of each task."""
    published: Literal["gpt2-large", "mistral-7b"] | None = None
    """The paper's table to show beside the results."""

    @model_validator(mode="after")
    def _require_dev_for_select(self) -> Self:
        if self.select and self.dev is None:
            raise config_error(
                "needs rows to choose on. Hold some out, as with `dev: 0.2`.", "select"
            )
        return self

    @model_validator(mode="after")
    def _require_heads_for_refit(self) -> Self:
        if self.refit_heads and not any(task.spec.has_head for task in self.tasks):
            raise config_error("has no effect, since no task has a head. Remove it.", "refit_heads")
        return self

    @model_validator(mode="after")
    def _refuse_repeats(self) -> Self:
        """Reject a seed, a task name or a perplexity text's name that appears twice."""
        listed: dict[str, list[Any]] = {
            "seeds": self.seeds,
            "tasks": [name for task in self.tasks for name in {task.name, *task.step_names}],
            "perplexity": [text.title for text in self.perplexity],
        }
        for key, values in listed.items():
            for index, value in enumerate(values):
                if value in values[:index]:
                    remedy = "Remove one." if key == "seeds" else "Give each its own `name`."
                    raise config_error(f'"{value}" is there twice. {remedy}', key)
        return self


def json_schema() -> dict[str, Any]:
    """Generate the JSON Schema from the classes that validate an experiment."""
    schema = ExperimentFile.model_json_schema(schema_generator=_SchemaWithShorthands)
    return {
        "$schema": _SchemaWithShorthands.schema_dialect,
        **schema,
        "title": "curlora experiment",
    }


class _SchemaWithShorthands(GenerateJsonSchema):
    """A JSON Schema generator that also allows shorthands, lone list entries and sweeps.

    The validators accept those forms, but pydantic's generator would leave them out.
    """

    def field_title_should_be_set(self, schema: Any) -> bool:
        """Return False, so that no field gets an automatic title in the schema."""
        return False

    def encode_default(self, dft: Any) -> Any:
        """Encode the default value `dft` as JSON, keeping only a block's explicit settings.

        Editors insert a default exactly as the schema has it, so it should be minimal.
        """
        if isinstance(dft, list):
            return [self.encode_default(item) for item in dft]
        if isinstance(dft, BaseModel):
            return dft.model_dump(mode="json", exclude_unset=True)
        return super().encode_default(dft)

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        """Return a settings class's JSON Schema, extended with sweeps and its string shorthand."""
        block = super().model_schema(schema)
        model = schema["cls"]
        properties = block["properties"]
        if issubclass(model, TrainingConfig | StrategySettings):
            properties.update({key: _or_sweep(setting) for key, setting in properties.items()})
        if issubclass(model, TaskConfig):
            del block["required"]  # `builtin` can stand in for the name
            block["anyOf"] = [{"required": ["name"]}, {"required": ["builtin"]}]
        shorthand = getattr(model, "shorthand", None)
        if not shorthand:
            return block
        alone = {key: item for key, item in properties[shorthand].items() if key != "default"}
        return {"anyOf": [{"type": "string", "allOf": [alone]}, block]}

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        """Return the JSON Schema of a field that has a before-validator.

        A list field also allows a single item, or null, if its validator accepts that form.
        """
        written = super().function_before_schema(schema)
        if written.get("type") != "array" or schema["function"]["type"] != "no-info":
            return written
        validator = schema["function"]["function"]
        forms = [written]
        if validator("one") == ["one"]:
            forms.append(written["items"])
        if validator(None) == []:
            forms.append({"type": "null"})
        return {"anyOf": forms}


def _or_sweep(setting: JsonSchemaValue) -> JsonSchemaValue:
    """Extend a setting's JSON Schema so that it also accepts `{sweep: [value, ...]}`."""
    annotations: JsonSchemaValue = {
        key: setting[key] for key in ("description", "default") if key in setting
    }
    value = {key: item for key, item in setting.items() if key not in annotations}
    values = {"type": "array", "items": value, "minItems": 1, "uniqueItems": True}
    sweep = {
        "type": "object",
        "properties": {"sweep": values},
        "required": ["sweep"],
        "additionalProperties": False,
    }
    return {**annotations, "anyOf": [value, sweep]}
