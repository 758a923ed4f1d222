"""The options of `diff` and `repair` that say how to load and to prompt a model."""

import json
from typing import Any, Literal, Self

from pydantic import ValidationError

from curlora.config.base import Settings
from curlora.config.schema import MIXED, DeviceMap, Dtype, TemplateArguments
from curlora.errors import InputError

Quantize = Literal["auto", "none", "4bit", "fp4", "8bit"]
Chat = Literal["auto", "task", "off"]


class LoadOptions(Settings):
    """How to load and to prompt a model. `curlora.diff` explains the fields."""

    device: str = "auto"
    dtype: Dtype = "auto"
    quantize: Quantize = "auto"
    device_map: DeviceMap | None = None
    trust_remote_code: bool = False
    chat_template_kwargs: TemplateArguments = {}
    chat: Chat = "auto"

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        """Return the options for a function's arguments, or raise `InputError` for a wrong one."""
        try:
            options = cls(**arguments)
        except ValidationError as error:
            [first, *_] = error.errors()
            name = first["loc"][0]
            raise InputError(f"`{name}` is {arguments[str(name)]!r}: {first['msg']}") from None
        if options.dtype == MIXED and options.quantize not in ("auto", "none"):
            raise InputError(f"--dtype {MIXED} does not work with --quantize. Remove one.")
        return options

    @property
    def thinking(self) -> bool | None:
        """Whether the task is asked with thinking on, or None if its rows are to decide."""
        given = self.chat_template_kwargs.get("enable_thinking")
        return None if given is None else bool(given)

    def as_arguments(self) -> list[str]:
        """Return the command line's arguments for the options that were given, but for `device`."""
        given = self.model_dump(exclude_defaults=True, exclude={"device"})
        arguments = ["--trust-remote-code"] if given.pop("trust_remote_code", False) else []
        for key, value in given.pop("chat_template_kwargs", {}).items():
            arguments += ["--template-arg", f"{key}={json.dumps(value)}"]
        for name, value in given.items():
            arguments += [f"--{name.replace('_', '-')}", value]
        return arguments

    def require_only_device(self, subject: str) -> None:
        """Raise `InputError` if any option but `device` was given, as none applies to `subject`."""
        if self.as_arguments():
            raise InputError(
                "--dtype, --quantize, --device-map, --trust-remote-code, --template-arg and --chat "
                f"have no effect on {subject}. Remove them."
            )
