"""Read how a fine-tune's own files say that it is to be run, and name what differs from its base.

A user's plain `from_pretrained` and `generate` take the chat template, the end tokens, config.json
and generation_config.json from the fine-tune's folder. So does `diff`.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from curlora.chat.chat_template import ChatTemplate, TemplateError
from curlora.chat.dialogue import TemplatedChat
from curlora.chat.model_tokenizer import ModelTokenizer, SavedTokenizer
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.findings.wording import make_finding
from curlora.names import format_names
from curlora.store.finding_records import Finding
from curlora.targets.settings import ChangedSettings, changed_settings

_PROBE_TEXT = " Don't pay €1,234.50 today!\n\n\tdef f(x):  return 'Ünïcode 長城'"


@dataclass(frozen=True)
class Serving:
    """How a fine-tune is run, where that differs from how its base model is.

    Args:
        tokenizer: Its own tokenizer and chat template, or None if the base's serve.
        lost_ends: The tokens that end the base's replies, and do not end its own.
        added_ends: The tokens that end its own replies, and not the base's.
        settings: Its generation settings, where those differ from the base's.
    """

    tokenizer: ModelTokenizer | None = None
    lost_ends: frozenset[int] = frozenset()
    added_ends: frozenset[int] = frozenset()
    settings: ChangedSettings = field(default_factory=ChangedSettings)

    def identity(self) -> list[Any]:
        """Return all of this that decides a model's replies, for the cache's key."""
        found: list[Any] = [sorted(self.lost_ends), sorted(self.added_ends), asdict(self.settings)]
        if self.tokenizer:
            own = self.tokenizer.pretrained
            found += [own.chat_template, own.special_tokens_map, self.tokenizer.raw.to_str()]
        return found


def read_serving(
    own: ModelFiles, base: ModelFiles, tokenizer: ModelTokenizer, title: str, is_adapter: bool
) -> tuple[Serving, list[Finding]]:
    """Return how a fine-tune is to be run, and a finding for each difference from its base.

    Args:
        own: The fine-tune's files.
        base: The base model's files.
        tokenizer: The tokenizer that the base model is asked with.
        title: What reports call the fine-tune.
        is_adapter: An adapter is run with its base's configuration and generation settings.
    """
    own_tokenizer, findings = _own_tokenizer(own, base, tokenizer, title, is_adapter)
    base_ends = _end_tokens(base)
    ends = _end_tokens(own)
    if is_adapter and not ends:
        ends = base_ends
    for evidence in _end_token_problems(own, ends, base_ends, own_tokenizer, tokenizer):
        finding = make_finding("end-token-differs", f"{title}: {evidence}", title)
        findings.append(finding.with_status("inconclusive"))
    if is_adapter:
        return Serving(own_tokenizer), findings
    settings, more = changed_settings(own, base, title)
    lost, added = frozenset(base_ends - ends), frozenset(ends - base_ends)
    return Serving(own_tokenizer, lost, added, settings), [*findings, *more]


def _end_tokens(files: ModelFiles) -> set[int]:
    """Return the tokens at which Transformers' `generate` stops a model that has these files."""
    if files.find("generation_config.json"):
        ends = files.read_json("generation_config.json").get("eos_token_id")
    else:
        text_config = files.config.get("text_config") or {}
        ends = files.config.get("eos_token_id", text_config.get("eos_token_id"))
    if ends is None:
        return set()
    return set(ends) if isinstance(ends, list) else {ends}


def _end_token_problems(
    own: ModelFiles,
    ends: set[int],
    base_ends: set[int],
    own_tokenizer: ModelTokenizer | None,
    base_tokenizer: ModelTokenizer,
) -> Iterator[str]:
    """Yield a sentence for each way in which a fine-tune may run past the end of its reply."""

    def spelled(tokens: set[int]) -> str:
        raw = (own_tokenizer or base_tokenizer).raw
        return format_names([raw.id_to_token(t) or str(t) for t in sorted(tokens)]) or "no token"

    if base_ends - ends:
        source = "its generation_config.json"
        if not own.find("generation_config.json"):
            source = "its config.json, since it has no generation_config.json"
        yield f"stops at {spelled(ends)}, by {source}. The base stops at {spelled(base_ends)}."
        return
    backend = own.tokenizer()
    specials = (backend or base_tokenizer.raw).get_added_tokens_decoder()
    ordinary = {token for token in ends - base_ends if token not in specials}
    if ordinary:
        yield f"also stops at {spelled(ordinary)}, which is ordinary text, and the base does not."
    if not backend:
        return
    end = SavedTokenizer(backend, own).special_tokens_map.get("eos_token")
    base_end = base_tokenizer.pretrained.special_tokens_map.get("eos_token")
    if end and base_end and end != base_end and backend.token_to_id(end) not in ends:
        yield f"its tokenizer ends a text with {end}, but `generate` stops at {spelled(ends)}."


def _own_tokenizer(
    own: ModelFiles, base: ModelFiles, tokenizer: ModelTokenizer, title: str, is_adapter: bool
) -> tuple[ModelTokenizer | None, list[Finding]]:
    """Return the fine-tune's tokenizer if it differs from the base's and can be used, and findings.

    `read_serving` explains the arguments.
    """
    base_backend = base.tokenizer() or tokenizer.raw
    backend = own.tokenizer() or base_backend  # a folder may have only SentencePiece's file
    saved, original = SavedTokenizer(backend, own), SavedTokenizer(base_backend, base)
    findings = []

    def add(code: str, evidence: str, is_measured: bool = True) -> None:
        finding = make_finding(code, f"{title}: {evidence}", title)
        findings.append(finding if is_measured else finding.with_status("inconclusive"))

    vocabulary, base_vocabulary = backend.get_vocab(), base_backend.get_vocab()
    differing = {token for token, _ in vocabulary.items() ^ base_vocabulary.items()}
    if differing:
        renumbered = differing & vocabulary.keys() & base_vocabulary.keys()
        listed = format_names(sorted(renumbered or differing))
        add(
            "tokenizer-differs",
            f"its tokenizer differs from the base's in {listed}.",
            not renumbered,
        )
    # Transformers may rebuild a tokenizer as it loads it, so either form of the base's counts.
    splits = [
        each.encode(_PROBE_TEXT, add_special_tokens=not original.chat_template).ids
        for each in (backend, base_backend, tokenizer.raw)
    ]
    splits_otherwise = not differing and splits[0] not in splits[1:]
    if splits_otherwise:
        add("tokenizer-differs", "its tokenizer splits text into other tokens than the base's.")

    chats = _sample_chats(saved)
    has_none = not (saved.chat_template or own.find("tokenizer_config.json"))
    if (
        has_none
        or saved.chat_template == original.chat_template
        or chats == _sample_chats(original)
    ):
        if not splits_otherwise:
            return None, findings
        return _wrapped(SavedTokenizer(backend, base if has_none else own), tokenizer), findings
    if not saved.chat_template:
        add("template-differs", "has no chat template, so it was measured in the base's.", False)
        return None, findings
    what = "another chat template than the base"
    if not original.chat_template:
        what = "a chat template, and the base has none"
    wrapped = _wrapped(saved, tokenizer)
    uses_new_tokens = any(token in str(chats) for token in differing)
    has_those_tokens = not is_adapter and backend.get_vocab_size() <= own.config.get(
        "vocab_size", 0
    )
    if (uses_new_tokens and not has_those_tokens) or not tokenizer.pretrained.chat_template:
        reason = "which needs tokens that the base lacks"
    elif not _can_chat(wrapped):
        reason = "which cannot be split into a prompt and a reply"
    else:
        add("template-differs", f"has {what}. It was measured in its own.")
        return wrapped, findings
    add("template-differs", f"has {what}. It was not measured in its own, {reason}.", False)
    return None, findings


def _wrapped(saved: SavedTokenizer, base: ModelTokenizer) -> ModelTokenizer:
    """Return a fine-tune's tokenizer, with the base's limits and template arguments."""
    own = ModelTokenizer(saved, base.max_length, base.end_tokens, base.template_arguments)
    own.thinks_unasked = base.thinks_unasked
    return own


def _can_chat(tokenizer: ModelTokenizer) -> bool:
    try:
        TemplatedChat(tokenizer, "")
    except InputError:
        return False
    return True


def _sample_chats(tokenizer: SavedTokenizer) -> object:
    """Return sample chats rendered with a tokenizer's chat template, to compare templates by.

    Trainers rewrite templates without changing their output, so comparing the source would give
    false alarms. Returns the source if it cannot be rendered, and None if there is no template.
    """
    if not tokenizer.chat_template:
        return None
    try:
        return ChatTemplate(tokenizer.chat_template, tokenizer.special_tokens_map).sample_chats()
    except TemplateError:
        return tokenizer.chat_template
