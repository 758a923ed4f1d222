"""Records from a table of predictions that another framework made. See docs/score.md."""

from curlora.analysis.imported.records import records_from

__all__ = ["records_from"]
