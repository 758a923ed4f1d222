"""The public surface as a flat mapping, so that a later version can be seen to hold all of it."""

import dataclasses
import inspect
import json
import re
import typing
from contextlib import redirect_stdout, suppress
from io import StringIO
from typing import Literal

from pydantic import BaseModel
from typer.main import get_command

import curlora
import curlora.adapter
from curlora.cli import app, main


def surface():
    return dict([*_python_names(), *_commands(), *_experiment_keys()])


def _python_names():
    for package in (curlora, curlora.adapter):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield path, "class" if inspect.isclass(value) else "function"
            if not inspect.isclass(value):
                yield from _parameters(path, value)
                yield from _fields(f"{path}()", typing.get_type_hints(value).get("return"))
                continue
            yield from _fields(path, value)
            for member, function in inspect.getmembers(value, inspect.isfunction):
                if function.__module__.startswith("curlora") and not member.startswith("_"):
                    yield from _parameters(f"{path}.{member}", function)
    yield "curlora.InputError is a ValueError", issubclass(curlora.InputError, ValueError)


def _parameters(path, function):
    for position, (name, it) in enumerate(inspect.signature(function).parameters.items()):
        place = "keyword" if it.kind is it.KEYWORD_ONLY else f"{it.kind.description} {position}"
        default = "required" if it.default is it.empty else repr(it.default)
        yield f"{path}({name})", f"{place}, {default}"


def _fields(path, kind):
    """The fields of a class that users make or are given, and of the classes within it."""
    for argument in typing.get_args(kind):
        yield from _fields(path, argument)
    if not (inspect.isclass(kind) and kind.__module__.startswith("curlora")):
        return
    if issubclass(kind, BaseModel):
        fields = {name: field.annotation for name, field in kind.model_fields.items()}
    else:
        fields = vars(kind).get("__annotations__", {})
    for name, annotation in fields.items():
        is_setting = dataclasses.is_dataclass(kind) and "()" not in path and hasattr(kind, name)
        yield f"{path}.{name}", repr(getattr(kind, name)) if is_setting else "field"
        yield from _fields(f"{path}.{name}", annotation)


def _commands():
    root = get_command(app)
    for name, command in {"": root, **root.commands}.items():
        for position, option in enumerate(command.params):
            is_flag = option.opts[0].startswith("-")
            for flag in option.opts + option.secondary_opts if is_flag else [f"#{position}"]:
                path = " ".join(["curlora", name, flag])
                many = ", repeatable" * (option.multiple or option.nargs == -1)
                yield path, ("required" if option.required else str(option.default)) + many
                hint = typing.get_type_hints(command.callback).get(option.name)
                for choice in typing.get_args(hint) if typing.get_origin(hint) is Literal else ():
                    yield f"{path} {choice}", "choice"


def _experiment_keys():
    with redirect_stdout(StringIO()) as printed, suppress(SystemExit):
        main(["schema"])
    schema = json.loads(printed.getvalue())

    def walk(path, node):
        if "$ref" in node:
            yield from walk(path, schema["$defs"][node["$ref"].rpartition("/")[2]])
        for choice in node.get("enum", [node["const"]] if "const" in node else []):
            yield f"{path} = {choice}", "choice"
        for form in [*node.get("anyOf", []), *node.get("allOf", []), node.get("items")]:
            yield from walk(path, form) if form else ()
        properties = node.get("properties", {})
        # Each strategy has settings of its own.
        named = re.findall(r'"const": "(\w+)"', json.dumps(properties.get("name", {})))[:1]
        for key, value in properties.items():
            if key != "sweep":
                below = ".".join([path, *named, key])
                needed = key in node.get("required", ())
                yield below, "required" if needed else json.dumps(value.get("default"))
                yield from walk(below, value)

    yield from walk("experiment", schema)
