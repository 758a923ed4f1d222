"""Read tool calls from data and from a model's reply, and compare them.

A call is `{"name": ..., "arguments": {...}}`. As an answer, calls are a JSON list of those.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from curlora.data.answers import NOT_JSON, equal_values, json_value
from curlora.data.tables import is_too_deep, parse_structure

Call = dict[str, Any]

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_NAME = r"[A-Za-z_][\w.-]*"
_TAG = r"<[^<>]*>|\[[A-Z_]+\]"
_NAME_THEN_JSON = re.compile(
    rf"(?:to=functions\.|{_TAG}|<function=)({_NAME})"
    rf"(?:{_TAG}|>|\s|```|commentary|json|(?<=\[CALL_ID\])\w+){{1,12}}(?=\{{)"
)
_XML_CALL = re.compile(
    rf'<(?:function=|(?:[^<>]*invoke|function) name="|tool_call>)({_NAME})["\s><]'
)
_XML_ARGUMENT = re.compile(
    r'(?:<parameter=([^>]+)>|<[^<>]*?param\w* name="([^"]+)"[^>]*>|<arg_key>(.+?)</arg_key>\s*'
    r"<arg_value>)\n?(.*?)\n?</(?:[^<>]*param\w*|arg_value)>",
    re.DOTALL,
)
_GEMMA_CALL = re.compile(rf"call:({_NAME})(?=\{{)")
_GEMMA_PIECE = re.compile(r'(<\|"\|>|<escape>)(.*?)\1|(?<=[{,])(\w+)(?=:)', re.DOTALL)
_PYTHON_CALLS = re.compile(rf"\[?{_NAME}\(.*\)\]?", re.DOTALL)


def as_call(value: Any) -> Call | None:
    """Return a call in any of the usual JSON layouts, or None if `value` is not one.

    Args:
        value: A mapping with a name and arguments, perhaps under "function".
    """
    if not isinstance(value, dict):
        return None
    if isinstance(value.get("function"), dict):
        value = value["function"]
    name = value.get("name", value.get("tool_name"))
    key = next((key for key in _ARGUMENT_KEYS if key in value), None)
    if not (isinstance(name, str) and key) or "description" in value:  # that is a tool's schema
        return None
    arguments = parse_structure(value[key]) or {}
    return {"name": name, "arguments": arguments} if isinstance(arguments, dict) else None


def calls_text(calls: list[Call]) -> str:
    return json.dumps(calls, ensure_ascii=False, default=str)


def find_calls(text: str) -> list[Call]:
    """Return the calls in a text, in the first syntax that finds any.

    Args:
        text: A reply, with its special tokens and without its thinking.
    """
    for syntax in _SYNTAXES:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if (calls := list(syntax(text))) and not is_too_deep(calls):
                return calls
    return []


def same_calls(said: str, right: str) -> float:
    """Score 1 for the same calls in any order, or for no call where none is right."""
    made, wanted = find_calls(said), find_calls(right)
    if len(made) != len(wanted):
        return 0.0
    if not made:
        return 1.0

    from scipy.optimize import linear_sum_assignment

    fits = [[_fits(call, other) for other in wanted] for call in made]
    pairs = zip(*linear_sum_assignment(fits, maximize=True), strict=True)
    return float(all(fits[i][j] for i, j in pairs))


def _fits(call: Call, right: Call) -> bool:
    return call["name"] == right["name"] and _accepts(right["arguments"], call["arguments"])


def _accepts(right: Any, given: Any) -> bool:
    """Compare an argument with the right one, which may be `{"$any": [accepted values]}`."""
    if isinstance(right, dict) and right.keys() == {"$any"}:
        return any(_accepts(option, given) for option in right["$any"])
    if isinstance(right, dict) and isinstance(given, dict):
        left_out = (right[key] for key in right.keys() - given.keys())
        return all(key in right and _accepts(right[key], given[key]) for key in given) and all(
            value is None or (isinstance(value, dict) and "" in value.get("$any", ()))
            for value in left_out
        )
    if isinstance(right, list) and isinstance(given, list):
        return len(right) == len(given) and all(map(_accepts, right, given))
    return equal_values(right, given)


def _json_calls(text: str) -> Iterator[Call]:
    """{"name": "f", "arguments": {"x": 1}}, in any wrapping: Hermes, Llama, Mistral."""
    end = 0
    for start in (found.start() for found in re.finditer(r'\{\s*"', text)):
        with suppress(ValueError):
            if start >= end:
                value, stop = json.JSONDecoder().raw_decode(text, start)
                if call := as_call(value):
                    end = stop
                    yield call


def _named_json_calls(text: str) -> Iterator[Call]:
    """A name between tags, then the arguments as JSON: gpt-oss, DeepSeek."""
    for found in _NAME_THEN_JSON.finditer(re.sub(r">function<", "><", text)):
        arguments = json.JSONDecoder().raw_decode(found.string, found.end())[0]
        yield {"name": found[1], "arguments": arguments}


def _xml_calls(text: str) -> Iterator[Call]:
    """<function=f><parameter=x>1</parameter> and its relatives: Qwen3-Coder, GLM."""
    _, *pieces = _XML_CALL.split(re.sub(r"(?<=\w)(?=<arg_key>|</tool_call>)", " ", text))
    for name, body in zip(pieces[::2], pieces[1::2], strict=True):
        found = _XML_ARGUMENT.findall(body)
        yield {"name": name, "arguments": {"".join(keys): _typed(v) for *keys, v in found}}


def _typed(text: str) -> Any:
    value = json_value({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return parse_structure(text) if value is NOT_JSON else value


def _gemma_calls(text: str) -> Iterator[Call]:
    """call:f{x:1,y:<|"|>text<|"|>}."""
    text = _GEMMA_PIECE.sub(lambda found: json.dumps(found[3] or found[2]), text)
    for found in _GEMMA_CALL.finditer(text):
        yield {"name": found[1], "arguments": json.JSONDecoder().raw_decode(text, found.end())[0]}


def _python_calls(text: str) -> Iterator[Call]:
    """[f(x=1), g(y="text")], alone or between tags: Llama 3.2, LFM2, OLMo."""
    for piece in re.split(r"</?\|?(?:tool|func|python)[^<>]*>|```\w*", text):
        if _PYTHON_CALLS.fullmatch(piece.strip()):
            for line in ast.parse(piece.strip()).body:
                value: Any = getattr(line, "value", None)
                for node in getattr(value, "elts", [value]):
                    if not isinstance(node, ast.Call) or node.args:
                        raise ValueError(piece)
                    arguments = {key.arg: _literal(key.value) for key in node.keywords}
                    yield {"name": ast.unparse(node.func), "arguments": arguments}


def _literal(node: ast.expr) -> Any:
    """Evaluate a Python literal, in which JSON's true, false and null may stand."""
    try:
        return json.loads(json.dumps(ast.literal_eval(node)))
    except ValueError:
        return json.loads(ast.unparse(node).replace("'", '"'))


_SYNTAXES: tuple[Callable[[str], Iterator[Call]], ...] = (
    _gemma_calls,
    _xml_calls,
    _json_calls,
    _named_json_calls,
    _python_calls,
)
