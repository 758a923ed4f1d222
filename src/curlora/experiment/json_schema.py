"""The experiment file's JSON Schema, for editors. It is generated from the model that validates."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from curlora.experiment.schema import ExperimentFile
from curlora.experiment.strategies import StrategySettings
from curlora.experiment.tasks import Task
from curlora.experiment.training import Training


def json_schema() -> dict[str, Any]:
    schema = ExperimentFile.model_json_schema(schema_generator=_AsWritten)
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "curlora experiment"}


class _AsWritten(GenerateJsonSchema):
    """Adds what validators accept before the model sees it: shorthands, lone entries, sweeps."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def encode_default(self, dft: Any) -> Any:
        """Editors insert a default as it is here, so a block lists only what must be written."""
        if isinstance(dft, list):
            return [self.encode_default(item) for item in dft]
        if isinstance(dft, BaseModel):
            return dft.model_dump(mode="json", exclude_unset=True)
        return super().encode_default(dft)

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        block, model = super().model_schema(schema), schema["cls"]
        properties = block["properties"]
        if issubclass(model, Training | StrategySettings):
            properties.update({key: _or_sweep(it) for key, it in properties.items()})
        if issubclass(model, Task):
            del block["required"]  # `builtin` can stand in for the name
            block["anyOf"] = [{"required": ["name"]}, {"required": ["builtin"]}]
        if not (shorthand := getattr(model, "shorthand", None)):
            return block
        alone = {key: it for key, it in properties[shorthand].items() if key != "default"}
        return {"anyOf": [{"type": "string", "allOf": [alone]}, block]}

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        written = super().function_before_schema(schema)
        if written.get("type") != "array" or schema["function"]["type"] != "no-info":
            return written
        validator, forms = schema["function"]["function"], [written]
        if validator("one") == ["one"]:
            forms.append(written["items"])
        if validator(None) == []:
            forms.append({"type": "null"})
        return {"anyOf": forms}


def _or_sweep(setting: JsonSchemaValue) -> JsonSchemaValue:
    about: JsonSchemaValue = {
        key: setting[key] for key in ("description", "default") if key in setting
    }
    value = {key: it for key, it in setting.items() if key not in about}
    values = {"type": "array", "items": value, "minItems": 1, "uniqueItems": True}
    sweep = {
        "type": "object",
        "properties": {"sweep": values},
        "required": ["sweep"],
        "additionalProperties": False,
    }
    return {**about, "anyOf": [value, sweep]}
