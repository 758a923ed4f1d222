"""Shorten a chat by dropping its oldest turns. Its system prompt and its last request stay."""

from collections.abc import Callable
from itertools import pairwise

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.data.answers import without_thinking
from curlora.data.examples import Example


def without_oldest_turns(
    chat: Example,
    tokenizer: ModelTokenizer,
    limit: int,
    length_of: Callable[[Example], int],
) -> Example:
    """Return a chat with as few of its oldest turns dropped as makes it fit, if any number does.

    Args:
        chat: A row. One that is no chat, or has only one exchange, is returned as it is.
        tokenizer: Counts the tokens of each turn.
        limit: The most tokens that the chat may have.
        length_of: Returns a chat's length with its template and reply.
    """
    groups = _groups_to_drop(chat.roles)
    if not groups:
        return chat
    sizes = _turn_sizes(chat, tokenizer)
    kept = set(range(len(sizes)))
    length = sum(sizes)
    markup = 0  # the template's tokens for each turn
    while True:
        while length > limit and groups:
            group = groups.pop(0)
            kept.difference_update(group)
            length -= sum(sizes[turn] + markup for turn in group)
        shorter = chat.with_turns(sorted(kept))
        if not groups:
            return shorter
        length = length_of(shorter)
        if length <= limit:
            return shorter
        # This counts the reply as markup too, so it is too high, and too little is dropped at once.
        markup = (length - sum(sizes[turn] for turn in kept)) // len(kept) + 1


def last_exchange(chat: Example) -> Example:
    """Return a chat without any of the turns that `without_oldest_turns` may drop."""
    dropped = {turn for group in _groups_to_drop(chat.roles) for turn in group}
    return chat.with_turns([turn for turn in range(len(chat.texts)) if turn not in dropped])


def is_surely_too_long(chat: Example, tokenizer: ModelTokenizer, limit: int) -> bool:
    """Return whether a chat's turns alone have over `limit` tokens. It is quick to find out."""
    return bool(chat.roles) and sum(_turn_sizes(chat, tokenizer)) > limit


def _turn_sizes(chat: Example, tokenizer: ModelTokenizer) -> list[int]:
    """Return the tokens in each turn's text, without the thinking, which templates leave out."""
    return [tokenizer.count(without_thinking(text)) for text in chat.texts]


def _groups_to_drop(roles: tuple[str, ...]) -> list[range]:
    """Return the turns that may be dropped, oldest first, in groups that must go together.

    A request goes with all that answers it, since templates demand that the roles take turns. After
    the last request, each tool call goes with its results, and the latest of those stays.
    """
    requests = [turn for turn, role in enumerate(roles) if role == "user"]
    if not requests:
        return []
    steps = [turn for turn in range(requests[-1], len(roles)) if roles[turn] == "assistant"]
    return [range(*ends) for ends in (*pairwise(requests), *pairwise(steps))]
