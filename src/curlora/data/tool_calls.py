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
from curlora.data.cells import is_too_deep, parse_structure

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
    """Normalise a tool call in any usual JSON layout to {"name": ..., "arguments": {...}}.

    Returns None if `value` is not a tool call.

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
    """Serialise tool calls as a JSON list, which is how a reference answer holds them."""
    return json.dumps(calls, ensure_ascii=False, default=str)


def find_calls(text: str) -> list[Call]:
    """Return the tool calls in a model's reply, or [] if there are none.

    The syntaxes of the model families are tried in turn, and the first that finds a call is used.

    Args:
        text: A reply, with its special tokens and without its thinking.
    """
    for syntax in _SYNTAXES:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            calls = list(syntax(text))
            if calls and not is_too_deep(calls):
                return calls
    return []


def same_calls(said: str, right: str) -> float:
    """Return 1.0 if the reply `said` makes the tool calls of the reference `right`, else 0.0.

    The order of the calls is ignored. Two texts without any calls also score 1.0.
    """
    made, expected = find_calls(said), find_calls(right)
    if len(made) != len(expected):
        return 0.0
    if not made:
        return 1.0

    from scipy.optimize import linear_sum_assignment

    matches = [[_call_matches(call, other) for other in expected] for call in made]
    pairs = zip(*linear_sum_assignment(matches, maximize=True), strict=True)
    return float(all(matches[i][j] for i, j in pairs))


def _call_matches(call: Call, right: Call) -> bool:
    """Return whether `call` has the name of the reference call `right`, and accepted arguments."""
    return call["name"] == right["name"] and _value_matches(right["arguments"], call["arguments"])


def _value_matches(right: Any, given: Any) -> bool:
    """Return whether the argument value `given` is accepted by the reference value `right`.

    At any depth, the reference may be `{"$any": [accepted values]}`. A key may be left out if its
    reference value is None, or if its accepted values include "".
    """
    if isinstance(right, dict) and right.keys() == {"$any"}:
        return any(_value_matches(option, given) for option in right["$any"])
    if isinstance(right, dict) and isinstance(given, dict):
        if not all(key in right and _value_matches(right[key], given[key]) for key in given):
            return False
        left_out = (right[key] for key in right.keys() - given.keys())
        return all(
            value is None or (isinstance(value, dict) and "" in value.get("$any", ()))
            for value in left_out
        )
    if isinstance(right, list) and isinstance(given, list):
        return len(right) == len(given) and all(map(_value_matches, right, given))
    return equal_values(right, given)


def _json_calls(text: str) -> Iterator[Call]:
    """Yield the tool calls written as JSON objects anywhere in `text` (Hermes, Llama, Mistral).

    An example is {"name": "f", "arguments": {"x": 1}}.
    """
    end = 0
    for found in re.finditer(r'\{\s*"', text):
        if found.start() < end:  # inside the previous call
            continue
        with suppress(ValueError):
            value, stop = json.JSONDecoder().raw_decode(text, found.start())
            call = as_call(value)
            if call:
                end = stop
                yield call


def _named_json_calls(text: str) -> Iterator[Call]:
    """Yield the tool calls written as a tagged name, then JSON arguments (gpt-oss, DeepSeek)."""
    for found in _NAME_THEN_JSON.finditer(re.sub(r">function<", "><", text)):
        arguments = json.JSONDecoder().raw_decode(found.string, found.end())[0]
        yield {"name": found[1], "arguments": arguments}


def _xml_calls(text: str) -> Iterator[Call]:
    """Yield the tool calls written as XML-like tags (Qwen3-Coder, GLM).

    An example is <function=f><parameter=x>1</parameter>.
    """
    _, *pieces = _XML_CALL.split(re.sub(r"(?<=\w)(?=<arg_key>|</tool_call>)", " ", text))
    for name, body in zip(pieces[::2], pieces[1::2], strict=True):
        found = _XML_ARGUMENT.findall(body)
        yield {
            "name": name,
            "arguments": {"".join(keys): _parse_xml_value(v) for *keys, v in found},
        }


def _parse_xml_value(text: str) -> Any:
    """Parse an XML argument's text as a JSON or Python value, or else return the text unchanged."""
    value = json_value({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return parse_structure(text) if value is NOT_JSON else value


def _gemma_calls(text: str) -> Iterator[Call]:
    """Yield the tool calls written in Gemma's syntax, such as call:f{x:1,y:<|"|>text<|"|>}."""
    text = _GEMMA_PIECE.sub(lambda found: json.dumps(found[3] or found[2]), text)
    for found in _GEMMA_CALL.finditer(text):
        yield {"name": found[1], "arguments": json.JSONDecoder().raw_decode(text, found.end())[0]}


def _python_calls(text: str) -> Iterator[Call]:
    """Yield the tool calls written as Python, alone or between tags (Llama 3.2, LFM2, OLMo).

    An example is [f(x=1), g(y="text")]. A positional argument raises `ValueError`.
    """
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
    """Evaluate the syntax tree of a Python literal, also accepting JSON's true, false and null."""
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
