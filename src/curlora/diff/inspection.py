"""Findings that need the model at hand: about its weights, and about what it samples."""

from collections import Counter

import numpy as np

from curlora.diff.answers import unended_answers
from curlora.diff.checks.conversation import ENDING_TURNS
from curlora.diff.measurement import Measurement
from curlora.diff.requests import CachedRequests
from curlora.diff.results import FAR_DRIFT
from curlora.diff.suite import PROMPTS
from curlora.findings.wording import make_finding
from curlora.names import format_names
from curlora.stats.intervals import estimate_per_token
from curlora.store.finding_records import Answers, Finding
from curlora.targets.local import LocalTarget
from curlora.targets.target import Prompt

# A fine-tune's chance of junk must be this much above the base's, and this many times it.
_MORE_JUNK = 0.02
_TIMES_THE_JUNK = 2
_SAMPLED = 12


def untrained_end_token(
    requests: CachedRequests, base: Measurement, tuned: Measurement
) -> Finding | None:
    """Report a model that cannot tell its end token from untrained ones, and writes those."""
    target = requests.target
    if not (tuned.weights and tuned.weights.end_twins and isinstance(target, LocalTarget)):
        return None
    twins = set(tuned.weights.end_twins)
    written = Counter(
        t for reply in requests.replies_so_far() for t in twins.intersection(reply.tokens)
    )
    if written.total() < 3:
        return None
    spell = target.tokenizer.raw.id_to_token
    wrong = format_names([str(spell(token)) for token, _ in written.most_common(2)])
    end = spell(target.end_token(as_chat=True) or 0)
    message = (
        f"{target.name}: it writes {wrong} where {end} belongs, because the output layer has the "
        f"same untrained row for {len(twins) + 1} tokens. Train `lm_head` and `embed_tokens` too, "
        "or end its turns with a token that the base knows."
    )
    checks = (name for name in (ENDING_TURNS, "stopping") if name in tuned.predictions)
    examples = [each for name in checks for each in unended_answers(name, base, tuned)]
    finding = Finding(code="never-stops", method=target.name, message=message)
    return finding.with_status("broken", examples)


def junk_when_sampled(
    requests: CachedRequests, base: Measurement, tuned: Measurement
) -> Finding | None:
    """Report a model that would sample far more junk than its base, with some sampled replies.

    The chance of junk comes from the whole distribution at each measured token, so it is exact. A
    model with a large drift is passed over, since all that it writes is unlikely to the base.
    """
    drift = tuned.drift.get(PROMPTS)
    if not drift or drift.junk is None or drift.base_junk is None or drift.answer is None:
        return None
    tokens = drift.tokens.sum()
    chance, base_chance = drift.junk.sum() / tokens, drift.base_junk.sum() / tokens
    excess = estimate_per_token(drift.junk - drift.base_junk, drift.tokens)
    is_flatter = (excess.low or 0) > _MORE_JUNK and chance > _TIMES_THE_JUNK * base_chance
    if not is_flatter or drift.kl.sum() / tokens > FAR_DRIFT:
        return None

    suite, target = requests.suite, requests.target
    rows = np.argsort(-drift.junk)[:_SAMPLED].tolist()
    prompts = [Prompt.of(suite.prompts[row][1]) for row in rows]
    samples = requests.sample(PROMPTS, prompts, suite.prompt_tokens)
    shown, base_answers = base.info.sources[0].prompts, base.drift[PROMPTS].answer
    assert base_answers is not None and isinstance(target, LocalTarget)
    examples = [
        Answers(prompt=f"(sampled) {shown[row]}", base=base_answers[row], tuned=sample.text)
        for row, sample in zip(rows, samples, strict=True)
        if sample.text != drift.answer[row]
    ]
    how = "with its own settings" if target.serving.settings.sampling else "at temperature 1"
    evidence = (
        f"{target.name}: its distribution is flatter than the base's. Sampled {how}, {chance:.1%} "
        f"of its tokens are ones that the base all but rules out, against {base_chance:.1%} of the "
        "base's own."
    )
    return make_finding("junk-when-sampled", evidence, target.name).with_status("broken", examples)
