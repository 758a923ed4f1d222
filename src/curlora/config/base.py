"""The base class of every block of settings, and the field types that they share."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError, core_schema

from curlora.errors import suggest

Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Name = Annotated[str, Field(min_length=1, max_length=120)]


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


OneOrMore = BeforeValidator(as_list)


def one_of(names: Iterable[str]) -> GetPydanticSchema:
    """Annotates a string that must be one of `names`, as `Literal` does for a fixed list."""
    return GetPydanticSchema(lambda *_: core_schema.literal_schema(list(names)))


def config_error(message: str, key: str | None = None) -> PydanticCustomError:
    """Build an error for a validator to raise, placed at `key` within its block."""
    return PydanticCustomError("config", "{message}", {"message": message, "key": key})


class Settings(BaseModel):
    """A block of an experiment file: immutable, strictly typed, and with no unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    shorthand: ClassVar[str | None] = None
    """The key that a bare string stands for, as `train: a.csv` does for `{path: a.csv}`."""

    @model_validator(mode="before")
    @classmethod
    def _read_block(cls, value: Any) -> Any:
        if isinstance(value, str) and cls.shorthand:
            return {cls.shorthand: value}
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise config_error(f"unknown key. {suggest(str(key), cls.model_fields)}", str(key))
        return value

    def given(self) -> dict[str, Any]:
        """Return the settings that were written, without the defaults."""
        return {key: value for key, value in self if key in self.model_fields_set}
