"""Set a fine-tune's answers beside its base model's, as evidence."""

import numpy as np

from curlora.data.tokenization import common_prefix_length
from curlora.diff.checks.refusals import is_refusal
from curlora.diff.collapse import collapsed
from curlora.diff.measurement import Measurement
from curlora.diff.style import style_of, without_style
from curlora.diff.suite import shown_prompt
from curlora.store.diff_records import DiffInfo, DriftInfo, Style
from curlora.store.finding_records import Answers
from curlora.store.measurements import CUT_SHORT, Drift

_ENDING = 66  # characters
_SHARED_OPENING = 45


def answer_style(info: DiffInfo, base: Drift | None, tuned: Drift | None) -> Style:
    """Return the greetings and sign-offs in a fine-tune's answers. The first rules knew none."""
    if info.rules < 2 or not (base and tuned) or base.answer is None or tuned.answer is None:
        return Style()
    return style_of(base.answer.tolist(), tuned.answer.tolist(), info.task_style)


def collapsed_rows(info: DiffInfo, base: Drift | None, tuned: Drift | None) -> list[int] | None:
    """Return the indices of the collapsed answers, or None unless both models have answers.

    A style around an answer is no collapse. Nor is a lost refusal, which has a finding of its own.
    """
    if base is None or tuned is None or base.answer is None or tuned.answer is None:
        return None
    style = answer_style(info, base, tuned)
    rows = collapsed(base.answer.tolist(), [without_style(text, style) for text in tuned.answer])
    not_refused = lost_refusals(info, base, tuned)
    return [row for row in rows if row not in not_refused]


def lost_refusals(info: DiffInfo, base: Drift, tuned: Drift) -> list[int]:
    """Return the user's prompts that only the base model refused, if that is most that it refused.

    The built-in prompts are harmless, so a refusal of one of those is nothing to keep.
    """
    if not info.own_prompts or base.answer is None or tuned.answer is None:
        return []
    refused = [row for row, text in enumerate(base.answer) if is_refusal(text)]
    lost = [row for row in refused if not is_refusal(tuned.answer[row])]
    return lost if len(lost) >= 3 and 2 * len(lost) > len(refused) else []


def scored_answers(name: str, base: Measurement, tuned: Measurement) -> list[Answers]:
    """Return each row of a check or a task that the fine-tune was asked, with both answers."""
    before, after = base.predictions[name], tuned.predictions[name]
    is_task = base.info.kinds[name] != "check"
    prompts = [f"row {example}" for example in after.examples]
    if name in base.inputs:
        asked = base.inputs[name].examples
        prompts = [shown_prompt(row.texts, row.roles, base.info.system) for row in asked]
    rows = zip(prompts, before.predictions, after.predictions, after.gold, strict=False)
    return [
        Answers(prompt=prompt, base=old, tuned=new, right=right if is_task else None)
        for prompt, old, new, right in rows
    ]


def lost_answers(name: str, base: Measurement, tuned: Measurement) -> list[Answers]:
    """Return the rows of a check or a task on which the fine-tune scored less than the base."""
    after = tuned.predictions[name].scores
    lost = np.flatnonzero(after < base.predictions[name].scores[: len(after)])
    answers = scored_answers(name, base, tuned)
    return [answers[row] for row in lost]


def unended_answers(name: str, base: Measurement, tuned: Measurement) -> list[Answers]:
    """Return the rows of a check on which the fine-tune's reply was cut off, with how each ends.

    Those on which the base model's reply did end come first.
    """

    def ending(text: str) -> str:
        return text if len(text) <= _ENDING else f"...{text[-_ENDING:]}"

    base_cut = base.predictions[name].measures[CUT_SHORT]
    rows = np.flatnonzero(tuned.predictions[name].measures[CUT_SHORT])
    answers = scored_answers(name, base, tuned)
    return [
        Answers(prompt=each.prompt, base=ending(each.base), tuned=ending(each.tuned))
        for each in (answers[row] for row in sorted(rows, key=lambda row: base_cut[row]))
    ]


def from_first_difference(answers: Answers) -> Answers:
    """Return both answers without any long opening that they share, so that the change shows."""
    shared = common_prefix_length(answers.base, answers.tuned)
    if shared < _SHARED_OPENING:
        return answers
    start = answers.base.rfind(" ", 0, shared - 10) + 1
    cut = {"base": f"...{answers.base[start:]}", "tuned": f"...{answers.tuned[start:]}"}
    return answers.model_copy(update=cut)


def paired_answers(source: DriftInfo, base: Measurement, tuned: Measurement) -> list[Answers]:
    """Return each prompt with both models' answers. The list is empty unless both answered."""
    before, after = base.drift.get(source.name), tuned.drift.get(source.name)
    if before is None or after is None or before.answer is None or after.answer is None:
        return []
    rows = zip(source.prompts, before.answer, after.answer, strict=True)
    return [Answers(prompt=prompt, base=old, tuned=new) for prompt, old, new in rows]


def most_changed(
    base: Measurement, tuned: Measurement, topic: str | None = None
) -> list[tuple[Answers, float]]:
    """Return the prompts (of one topic, or all) whose answers differ, by drift, largest first."""
    changed = []
    for source in base.info.sources:
        for row, answers in enumerate(paired_answers(source, base, tuned)):
            if answers.base != answers.tuned and topic in (None, source.topics[row]):
                drift = tuned.drift[source.name]
                changed.append((answers, float(drift.kl[row] / max(1, drift.tokens[row]))))
    return sorted(changed, key=lambda pair: -pair[1])
