"""Measure one model on a suite. `diff`, `watch` and `repair` all do so with `measure`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from curlora.diff import inspection, scoring, search
from curlora.diff.answers import paired_answers
from curlora.diff.cache import Cache
from curlora.diff.check import Check
from curlora.diff.checks.built_in import BuiltInCheck
from curlora.diff.measurement import Measurement
from curlora.diff.requests import CachedRequests
from curlora.diff.results import FAR_DRIFT
from curlora.diff.rounds import ask_all
from curlora.diff.style import greeting_in, style_of
from curlora.diff.suite import BASE_CANNOT, PROMPTS, SEARCH, ScoredTask, Suite
from curlora.diff.system_prompt import with_system_prompt
from curlora.errors import InputError
from curlora.findings.wording import make_finding
from curlora.model.tensors import DivergedError
from curlora.names import format_names
from curlora.progress import Progress
from curlora.store.finding_records import Finding
from curlora.store.measurements import Drift
from curlora.targets.drift import Reference
from curlora.targets.local import LocalTarget
from curlora.targets.servers.connection import RefusedError
from curlora.targets.servers.target import HttpTarget
from curlora.targets.target import Prompt, Reply, ReplyRequest, Source, Target
from curlora.targets.top_k_drift import TopKReference


def measure(
    target: Target,
    suite: Suite,
    base: Measurement | None = None,
    *,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Measurement:
    """Ask a model everything in a suite, and score its replies.

    Args:
        target: The model.
        suite: What to measure.
        base: The base model's measurement on the same suite. Without it, `target` is taken to be
            the base model, and the built-in checks are fitted to what it can do.
        cache: Where to look for results first, and to keep new ones. By default nothing is kept.
        progress: Shows a bar for each part. By default nothing is shown.
    Returns:
        The results. If a fine-tune's outputs are not finite, there are none, and `problem` says so.
    """
    requests = CachedRequests(target, suite, cache, progress or Progress())
    try:
        return _measure_tuned(requests, base) if base else _measure_base(requests)
    except DivergedError as error:
        if base is None:
            raise InputError(
                f"{suite.base}: {error}, so nothing can be compared with it. Check that its "
                "weights are sound, and that its precision suits the device."
            ) from None
        return Measurement(base.info, base.tasks, problem=str(error))


def measure_source(
    source: Source,
    suite: Suite,
    base: Measurement | None = None,
    *,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Measurement:
    """Open a model, call `measure` on it, and add what is known of the model's files."""
    with source.open() as target:
        found = measure(target, suite, base, cache=cache, progress=progress)
    findings = [*source.findings, *found.findings]
    is_whole_copy = not source.is_adapter and source.location != suite.base
    if is_whole_copy and base and found.weights and found.weights.is_copy_of(base.weights):
        evidence = f"{source.name}: its weights are the base model's, apart from any rounding."
        findings.append(make_finding("same-as-base", evidence, source.name).with_status("broken"))
    return replace(found, is_adapter=source.is_adapter, location=source.location, findings=findings)


def confirm_suspects(
    base: Source, tuned: Source, suite: Suite, found: Measurement, cache: Cache, progress: Progress
) -> list[Finding]:
    """Ask both models fresh requests of each kind that the search suspects, and report what holds.

    Args:
        base: The base model.
        tuned: The fine-tune.
        suite: The suite that was searched.
        found: The fine-tune's measurement on that suite, with its `suspects`.
        cache: Where to look for results first, and to keep new ones.
        progress: Shows a bar for each part.
    """
    prompts = [
        (group, with_system_prompt(example, suite.system))
        for group in found.suspects
        for example in search.fresh_requests(group, found.suspects)
    ]
    if not prompts:
        return []
    fresh = Suite(suite.base, prompts, system=suite.system, task_style=found.style)
    if SEARCH in suite.built_in:
        fresh.built_in.add(PROMPTS)
    before = measure_source(base, fresh, cache=cache, progress=progress)
    after = measure_source(tuned, fresh, before, cache=cache, progress=progress)
    if after.problem:
        found.problem = after.problem
        return []
    drift = after.drift[PROMPTS]
    answers = paired_answers(before.info.sources[0], before, after)
    findings = []
    for group in found.suspects:
        rows = [row for row, (name, _) in enumerate(prompts) if name == group]
        shown = [answers[row] for row in rows]
        findings.append(
            search.confirmed(tuned.name, group, drift.kl[rows], drift.tokens[rows], shown)
        )
    return [finding for finding in findings if finding]


def _measure_base(requests: CachedRequests) -> Measurement:
    """Measure the base model, and fit the suite to what it can do."""
    asked = requests.suite
    suite = replace(asked, scored=[], levels={}, left_out=dict(asked.left_out))
    checks = [part for part in asked.scored if isinstance(part, Check)]
    # Before the checks, since a row that does not fit stops everything.
    tasks = {task.name: requests.score_task(task, is_base=True) for task in asked.tasks}
    fitted, _ = ask_all(requests, {c.name: scoring.fit_and_score_base(asked, c) for c in checks})
    predictions = {}
    for part in asked.scored:
        if part.name in tasks:
            suite.scored.append(part)
            predictions[part.name] = tasks[part.name]
        elif own := fitted[part.name]:
            suite.scored.append(own.check)
            predictions[part.name] = own.rows
            if own.level:
                suite.levels[part.name] = own.level
        else:
            suite.left_out[part.name] = BASE_CANNOT

    found = Measurement(suite.diff_info(), suite.task_infos(), predictions, suite=suite)
    found.inputs = suite.rows()
    if suite.inspects_weights:
        found.weights = requests.inspect_weights()
    references = found.references
    if suite.prompts:
        references[PROMPTS] = requests.record_answers(PROMPTS, _prompts(suite), suite.prompt_tokens)
    for text in suite.texts:
        references[text.name] = requests.record_text(text)
    found.drift = {name: reference.unchanged() for name, reference in references.items()}
    if suite.prompts:
        found.drift[PROMPTS] = _with_answers(found.drift[PROMPTS], _answers(requests))
    if suite.search:
        references[SEARCH] = requests.record_answers(SEARCH, _pool(suite), search.SEARCH_TOKENS)
    return found


def _measure_tuned(requests: CachedRequests, base: Measurement) -> Measurement:
    """Measure a fine-tune on the parts of the suite that were fitted to its base model."""
    suite = requests.suite
    found = Measurement(base.info, base.tasks)
    if suite.inspects_weights:
        found.weights = requests.inspect_weights()
        if found.weights.not_finite:
            raise DivergedError(
                f"the weights are not finite in {format_names(found.weights.not_finite[:2])}"
            )

    replies = _answers(requests) if suite.prompts and suite.reads_answers else []
    if replies:
        base_answers = base.drift[PROMPTS].answer
        assert base_answers is not None
        found.style = style_of(base_answers.tolist(), [r.text for r in replies], suite.task_style)
    _score_tuned(requests, base, found)
    for text in suite.texts:
        found.drift[text.name] = requests.drift(text.name, base.references[text.name])
    if suite.prompts:
        _measure_prompts(requests, base, found, replies)
    findings = [
        inspection.untrained_end_token(requests, base, found),
        inspection.junk_when_sampled(requests, base, found) if suite.inspects_weights else None,
    ]
    found.findings = [finding for finding in findings if finding]
    return found


def _measure_prompts(
    requests: CachedRequests, base: Measurement, found: Measurement, replies: Sequence[Reply]
) -> None:
    """Add to `found` a fine-tune's drift on the prompts and, unless that is large, its suspects."""
    suite = requests.suite
    greetings = [greeting_in(reply.text, found.style) for reply in replies]

    def drift_on(name: str, prompts: list[Prompt], greetings: Sequence[str], tokens: int) -> Drift:
        if isinstance(requests.target, HttpTarget):
            with requests.progress.activity(
                f"{requests.target.name}: drift on {name}", len(prompts)
            ) as advance:
                return requests.target.drift(prompts, tokens, advance)
        reference = base.references[name]
        has_closings = bool(found.style.closings)
        own = _as_it_answers(requests.target, reference, prompts, greetings, has_closings, tokens)
        return requests.drift(name, own)

    prompts = _prompts(suite)
    drift = drift_on(PROMPTS, prompts, greetings or [""] * len(prompts), suite.prompt_tokens)
    found.drift = {PROMPTS: _with_answers(drift, replies) if replies else drift} | found.drift
    if suite.search and drift.kl.sum() < FAR_DRIFT * drift.tokens.sum():
        # It is not asked the pool's requests, so it is taken to greet them as it mostly does.
        greeted = Counter(filter(None, greetings))
        usual = greeted.most_common(1)[0][0] if 2 * greeted.total() > len(greetings) else ""
        on_pool = drift_on(SEARCH, _pool(suite), [usual] * len(suite.search), search.SEARCH_TOKENS)
        found.suspects = search.suspects(suite.search, on_pool)


def _as_it_answers(
    target: Target,
    reference: Reference | TopKReference,
    prompts: Sequence[Prompt],
    greetings: Sequence[str],
    has_closings: bool,
    max_tokens: int,
) -> Reference | TopKReference:
    """Return the base's answers in a fine-tune's own template, and after its own greetings.

    After a greeting, the answer's first token is spelled otherwise, so it is not measured. Nor is
    the last one, if the fine-tune has its own way to end.

    Args:
        target: The fine-tune.
        reference: The base model's distributions along its answers.
        prompts: What was asked.
        greetings: What the fine-tune says before each answer, or "".
        has_closings: Whether it adds a sign-off to its answers.
        max_tokens: The most tokens of an answer.
    """
    if not (isinstance(target, LocalTarget) and isinstance(reference, Reference)):
        return reference
    ends_otherwise = has_closings or bool(target.serving.tokenizer)
    if not (ends_otherwise or any(greetings)):
        return reference
    raw = target.tokenizer.raw
    questions = target.encode(prompts, max_tokens)
    skips_first = []
    for row, greeting in enumerate(greetings):
        sequence, count = reference.sequences[row], reference.last[row]
        skips_first.append(bool(greeting) and count > 1)
        if skips_first[-1]:
            first = sequence[len(sequence) - count + 1]
            spelled = raw.decode([first])
            is_text = bool(spelled) and "\ufffd" not in spelled  # and not a part of a character
            opening = raw.encode(
                greeting + spelled if is_text else greeting, add_special_tokens=False
            )
            questions[row] = [*questions[row], *opening.ids, *([] if is_text else [first])]
    return reference.reworded(questions, skips_first, ends_otherwise)


def _score_tuned(requests: CachedRequests, base: Measurement, found: Measurement) -> None:
    """Add to `found` a fine-tune's rows of each check, benchmark and task, or why it has none."""
    suite = requests.suite
    assert base.suite
    wanted = {part.name for part in suite.scored}
    parts = [part for part in base.suite.scored if part.name in wanted]
    checks = {}
    for part in parts:
        if isinstance(part, BuiltInCheck):
            before = base.predictions[part.name]
            checks[part.name] = scoring.score_tuned(suite, part, before, found.style)
        elif isinstance(part, Check):
            checks[part.name] = scoring.score_all(part)
    rows, found.refused = ask_all(requests, checks)
    for part in parts:
        if isinstance(part, ScoredTask):
            try:
                rows[part.name] = requests.score_task(part, is_base=False)
            except RefusedError as error:
                found.refused[part.name] = error.reason
    found.predictions = {part.name: rows[part.name] for part in parts if part.name in rows}


def _answers(requests: CachedRequests) -> list[Reply]:
    """Return the model's own replies to the prompts that drift is measured on."""
    suite = requests.suite
    request = ReplyRequest(_prompts(suite), suite.prompt_tokens)
    return requests.generate(PROMPTS, f"answer the {PROMPTS}", request)


def _prompts(suite: Suite) -> list[Prompt]:
    return [Prompt.of(example) for _, example in suite.prompts]


def _pool(suite: Suite) -> list[Prompt]:
    return [Prompt.of(request.example) for request in suite.search]


def _with_answers(drift: Drift, replies: Sequence[Reply]) -> Drift:
    """Return `drift` with the text and the token count of the model's replies added."""
    answers = np.array([reply.text for reply in replies], dtype=object)
    lengths = np.array([len(reply.tokens) for reply in replies])
    return replace(drift, answer=answers, answer_tokens=lengths)
