"""Numbers in sentences."""

from collections.abc import Sequence

from curlora.analysis.comparisons import Comparison


def listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def signed(value: float, digits: int) -> str:
    return f"{value:+.{digits}f}" if round(value, digits) else f"{0:.{digits}f}"


def magnitude(value: float) -> str:
    """A perplexity, or a ratio of two."""
    if abs(value - 1) < 0.1:
        return f"{value:.3f}"
    return f"{value:.2f}" if value < 1e6 else f"{value:.1e}"


def amount(comparison: Comparison, in_points: bool) -> str:
    """Like "+4.2 points, interval +1.0 to +7.4"."""
    is_ratio, found = comparison.measure == "perplexity_ratio", comparison.estimate

    def shown(value: float) -> str:
        if is_ratio:
            return magnitude(value)
        return signed(100 * value, 1) if in_points else signed(value, 3)

    unit = " times" if is_ratio else " points" if in_points else ""
    if found.low is None or found.high is None:
        return f"{shown(found.value)}{unit}, no interval"
    text = f"{shown(found.value)}{unit}, interval {shown(found.low)} to {shown(found.high)}"
    return f"{text} before correction" if reading(comparison).startswith("maybe") else text


def reading(comparison: Comparison) -> str:
    """The verdict, or `maybe higher` or `maybe lower` if only the correction stands in its way."""
    found, level = comparison.estimate, comparison.measure == "perplexity_ratio"
    if comparison.verdict == "not detectable":
        if found.low is not None and found.low > level:
            return "maybe higher"
        if found.high is not None and found.high < level:
            return "maybe lower"
    return comparison.verdict
