"""The roles of chat messages, and the aliases that data sets use for them."""

from difflib import get_close_matches

from curlora.names import shorten

ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
CALLING_ROLES = ("function_call", "tool_call")
"""Roles whose text is a call that the assistant makes."""
KNOWN_ROLES = (
    *("system", "developer", "user", "assistant", "tool"),
    *("tool_response", "tool_result", "tool_results", "environment"),
)
"""The roles that any model takes. Others are taken if the model's chat template names them."""


def nearest_role(role: str) -> str | None:
    """Return the known role or alias that `role` may be a misspelling of, if there is one.

    Args:
        role: A role that is not known, in lower case.
    """
    nearest = get_close_matches(role, [*KNOWN_ROLES, *ALIASES, *CALLING_ROLES], n=1)
    return nearest[0] if nearest else None


def unknown_role(where: str, role: str) -> str:
    """Return the error message for an unknown chat role, suggesting a similar role if any.

    Args:
        where: The file and line of its chat.
        role: The role, in lower case.
    """
    problem = f'{where}: the role "{shorten(role)}" is unknown.'
    nearest = nearest_role(role)
    if nearest:
        return f'{problem} Did you mean "{nearest}"? Correct it.'
    return f"{problem} Change it to system, user, assistant or tool."
