"""The first cause to look for: a deployed model is given another prompt than its reference."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from curlora.chat.dialogue import Request
from curlora.data.tokenization import common_prefix_length
from curlora.diff.deployed.findings import Findings
from curlora.errors import InputError
from curlora.store.finding_records import Answers, Concern
from curlora.targets.local import LocalTarget
from curlora.targets.servers.connection import RefusedError
from curlora.targets.servers.server import Rendering
from curlora.targets.target import Prompt

_QUESTION = {"role": "user", "content": "Which river runs through Cairo?"}
_SYSTEM = {"role": "system", "content": "You are a guide. Answer in one sentence."}
_RARE_TEXT = "Don't pay €1,234.50 today!\n\n\tdef f(x):  return 'Ünïcode 長城'"
_TOOL_NAME = "river_length"
_TOOL = {
    "type": "function",
    "function": {
        "name": _TOOL_NAME,
        "description": "Look up the length of a river.",
        "parameters": {
            "type": "object",
            "required": ["river"],
            "properties": {"river": {"type": "string", "description": "The river's name."}},
        },
    },
}
_CALL = {"type": "function", "function": {"name": _TOOL_NAME, "arguments": {"river": "Nile"}}}
_CHARACTERS_BEFORE = 20
_CHARACTERS_AFTER = 50


class Probe(NamedTuple):
    """A request whose rendering is compared.

    Args:
        what: What messages call it.
        request: The request, with what the reference reads.
        status: What a difference makes the model. Servers lay out a tool's JSON in their own
            ways, and split rare text otherwise, and the checks show whether that does harm.
    """

    what: str
    request: Request
    status: Concern


class Difference(NamedTuple):
    """How a rendering differs: a phrase, the name of its remedy, and both sides if they show."""

    evidence: str
    fault: str
    sides: tuple[str, str] | None = None


def probes(reference: LocalTarget, task_prompts: Sequence[Prompt]) -> Iterator[Probe]:
    """Yield a request of each shape that the reference takes, and the first of a task's."""
    earlier = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
    call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    result = {"role": "tool", "name": _TOOL_NAME, "tool_call_id": "call00000", "content": "6650"}
    chats: list[tuple[str, Prompt, Concern]] = [
        ("a chat with a system turn", Prompt(messages=[_SYSTEM, _QUESTION]), "broken"),
        ("a chat of three turns", Prompt(messages=[*earlier, _QUESTION]), "broken"),
        ("a chat with tools", Prompt(messages=[_QUESTION], tools=[_TOOL]), "moved"),
        ("a tool's result", Prompt(messages=[_QUESTION, call, result], tools=[_TOOL]), "moved"),
    ]
    rows = list(islice((row for row in task_prompts if _is_read_alike(reference, row)), 1))
    wanted: list[tuple[str, Prompt, Concern]] = [
        ("a plain question", Prompt(_QUESTION["content"]), "broken"),
        *(chats if reference.is_chat else []),
        *(("a row of the task", row, "moved" if row.tools else "broken") for row in rows),
        ("a text with rare characters", Prompt(_RARE_TEXT), "moved"),
    ]
    for what, prompt, status in wanted:
        try:
            [request] = reference.requests([prompt], 1)
        except InputError:  # the reference's own template refuses it
            continue
        yield Probe(what, request, status)


def _is_read_alike(reference: LocalTarget, prompt: Prompt) -> bool:
    """Return False if a prompt spells a special token, which only a server reads as that token."""
    texts = "\n".join(prompt.as_example(0, "").texts)
    tokenizer = reference.tokenizer
    return bool(tokenizer.raw.encode(texts).ids == tokenizer.with_specials.encode(texts).ids)


def compare_prompts(
    findings: Findings,
    reference: LocalTarget,
    task_prompts: Sequence[Prompt],
    render: Callable[[Request], Rendering],
) -> None:
    """Add `template-differs` for the gravest difference from the prompts that the reference reads.

    Args:
        findings: Collects the finding.
        reference: The model that the deployed one should equal.
        task_prompts: Prompts of the user's tasks.
        render: Returns what can be seen of the deployed model's prompt for a request.
    """
    differences = []
    seen = set()
    for probe in probes(reference, task_prompts):
        request = probe.request
        status = probe.status
        difference: Difference | None
        try:
            rendering = render(request)
        except RefusedError as error:
            if error.is_about_length or not error.is_about_template:
                findings.refused[probe.what] = error.reason
                continue
            fault = "tools" if request.tools else "template"
            difference = Difference(f"refuses {probe.what}, with {error.reason}", fault)
        else:
            seen |= {part for part, value in rendering._asdict().items() if value is not None}
            difference = _difference(reference, probe, rendering)
            if difference and _drops_tools(reference, request, rendering):
                status = "broken"
                difference = difference._replace(evidence="leaves the tools out of the prompt")
        if difference:
            differences.append((status, probe, difference))

    if not seen & {"text", "tokens"}:
        counted = "so only its length was compared" if seen else "nor its length"
        findings.deployment.not_seen.append(f"its prompt (the server does not show it, {counted})")
    if differences:
        differences.sort(key=lambda each: each[0] != "broken")
        examples = [
            Answers(prompt=f"({probe.what}, as it is read)", base=d.sides[0], tuned=d.sides[1])
            for _, probe, d in differences
            if d.sides
        ]
        status, _, first = differences[0]
        findings.add("template-differs", status, f"it {first.evidence}.", first.fault, examples)


def _difference(reference: LocalTarget, probe: Probe, seen: Rendering) -> Difference | None:
    """Return how a rendering differs from the reference's, by the most telling part that shows."""
    request = probe.request
    fault = "tools" if request.tools else "template"
    if seen.text is not None and seen.tokens != request.tokens:
        # A server may take BOS off the text, and add it as a token. So the tokens decide on BOS.
        bos = reference.tokenizer.pretrained.special_tokens_map.get("bos_token") or ""
        if seen.text.removeprefix(bos) != request.text.removeprefix(bos):
            return _renders_otherwise(probe, fault, request.text, seen.text)
    if seen.tokens is not None and seen.tokens != request.tokens:
        raw = reference.tokenizer.raw
        expected = raw.decode(request.tokens, skip_special_tokens=False)
        text = raw.decode(seen.tokens, skip_special_tokens=False)
        bos_problem = _bos_problem(request.tokens, seen.tokens)
        if bos_problem:
            return Difference(bos_problem, "bos", _around_difference(expected, text))
        if seen.text is None and text != expected:
            return _renders_otherwise(probe, fault, expected, text)
        start = common_prefix_length(request.tokens, seen.tokens)
        own, other = (
            " | ".join(str(raw.id_to_token(token)) for token in tokens[start : start + 8])
            for tokens in (request.tokens, seen.tokens)
        )
        return Difference(f"splits {probe.what} into other tokens", "tokenizer", (own, other))
    if seen.length is not None and seen.length != len(request.tokens):
        counts = (
            f"reads {seen.length:,} tokens of {probe.what}, where the reference reads "
            f"{len(request.tokens):,}"
        )
        if abs(seen.length - len(request.tokens)) == 1 and probe.what == "a plain question":
            return Difference(f"{counts}, so BOS may be doubled or missing", "bos")
        return Difference(counts, fault if seen.text is None else "tokenizer")
    return None


def _renders_otherwise(probe: Probe, fault: str, expected: str, seen: str) -> Difference:
    evidence = f"renders {probe.what} otherwise than the reference"
    return Difference(evidence, fault, _around_difference(expected, seen))


def _bos_problem(expected: list[int], seen: list[int]) -> str | None:
    """Return a phrase if two prompts differ only in that one has an extra token at its start."""
    seen_without_first, expected_without_first = seen[1:], expected[1:]
    if seen_without_first == expected:
        which = "a second" if seen[0] == expected[0] else "a"
        return f"starts the prompt with {which} BOS token"
    if seen == expected_without_first:
        return "leaves out the BOS token that starts the prompt"
    return None


def _drops_tools(reference: LocalTarget, request: Request, seen: Rendering) -> bool:
    """Return whether a request has tools of which the deployed model's prompt shows nothing."""
    if not request.tools:
        return False
    name = request.tools[0].get("function", request.tools[0]).get("name", "")
    if seen.text is not None:
        return name not in seen.text
    if seen.tokens is not None:
        return name not in reference.tokenizer.raw.decode(seen.tokens)
    [without] = reference.requests([Prompt(messages=request.messages)], 1)
    return seen.length == len(without.tokens)


def _around_difference(expected: str, seen: str) -> tuple[str, str]:
    """Return both texts around the first place where they differ, with whitespace spelled out."""
    position = common_prefix_length(expected, seen)
    start, end = max(0, position - _CHARACTERS_BEFORE), position + _CHARACTERS_AFTER

    def excerpt(text: str) -> str:
        quoted = json.dumps(text[start:end], ensure_ascii=False).replace("  ", " \\x20")
        return f"{'...' if start else ''}{quoted}{'...' if len(text) > end else ''}"

    return excerpt(expected), excerpt(seen)
