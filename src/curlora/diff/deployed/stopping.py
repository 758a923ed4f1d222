"""The second cause to look for: a server does not stop, or does not choose, as it was asked to."""

from collections.abc import Sequence

import torch

from curlora.chat.dialogue import Request
from curlora.diff.deployed.findings import Findings
from curlora.diff.measurement import Measurement
from curlora.diff.suite import PROMPTS
from curlora.store.finding_records import Answers
from curlora.targets.servers.completions import Completion
from curlora.targets.servers.target import HttpTarget
from curlora.targets.top_tokens import TopTokens

_FEWEST_ROWS = 3
_TIE = 0.05  # two log-probabilities this close may be ordered either way by rounding
_UNLIKELY_END = 0.01


def check_stopping(
    findings: Findings,
    target: HttpTarget,
    requests: Sequence[Request],
    answers: Sequence[Completion],
    base: Measurement,
) -> None:
    """Report a server that writes past an end token, stops before one, or is not greedy.

    Args:
        findings: Collects the findings.
        target: The server.
        requests: The prompts that drift is measured on.
        answers: The server's answers to those, with its likeliest tokens.
        base: The reference's measurement, with its own answers.
    """
    dialogue = target.reference.dialogue()
    ends, id_of = dialogue.end_tokens, target.spelling.id_of
    expected = base.drift[PROMPTS].answer
    assert expected is not None

    def shown(rows: Sequence[int]) -> list[Answers]:
        prompts = base.info.sources[0].prompts
        rows = sorted(rows, key=lambda row: expected[row] == answers[row].text.strip())
        return [Answers(prompt=prompts[r], base=expected[r], tuned=answers[r].text) for r in rows]

    overran, not_greedy, ended_early = [], [], []
    for row, answer in enumerate(answers):
        positions = [each for each in answer.positions if each.top]
        likeliest = [max(each.top, key=lambda token: token.logprob) for each in positions]
        written = [each.written for each in positions]
        if any(
            token.logprob - own.logprob > _TIE
            for token, own in zip(likeliest, written, strict=True)
        ):
            not_greedy.append(row)
        if any(id_of(token) in ends for token in likeliest[:-1]):
            overran.append(row)
        text = answer.text.strip()
        is_shorter = expected[row].startswith(text) and expected[row] != text
        wrote_end = bool(written) and id_of(written[-1]) in ends
        if is_shorter and not (answer.is_cut_off or wrote_end):
            ended_early.append(row)

    total = len(answers)
    if len(overran) >= max(_FEWEST_ROWS, len(not_greedy) // 2):
        end = target.reference.tokenizer.raw.id_to_token(dialogue.end_token or 0)
        evidence = (
            f"it goes on where the model ends its reply with {end}, in {len(overran)} of "
            f"{total} answers."
        )
        token = dialogue.end_token
        findings.add("end-token-differs", "broken", evidence, "end-token", shown(overran), token)
    elif len(not_greedy) >= _FEWEST_ROWS:
        evidence = (
            f"at temperature 0, it does not always write its likeliest token: {len(not_greedy)} "
            f"of {total} answers."
        )
        findings.add("sampling-differs", "moved", evidence, "not-greedy", shown(not_greedy))
    if len(ended_early) >= _FEWEST_ROWS and dialogue.end_token is not None:
        raw = target.reference.tokenizer.raw
        sequences = [
            requests[row].tokens + raw.encode(answers[row].text, add_special_tokens=False).ids
            for row in ended_early
        ]
        ids = torch.full((len(sequences), 1), dialogue.end_token)
        at_end = TopTokens(sequences, [1] * len(sequences), ids, torch.zeros(ids.shape))
        chances = at_end.scored_by(target.reference).listed[:, 0].exp().tolist()
        rows = [row for row, p in zip(ended_early, chances, strict=True) if p < _UNLIKELY_END]
        if len(rows) >= _FEWEST_ROWS:
            evidence = f"it stops where the reference goes on, in {len(rows)} of {total} answers."
            findings.add("stops-early", "broken", evidence, "early-stop", shown(rows))
