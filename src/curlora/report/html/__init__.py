"""report.html: one file, with no script and nothing to fetch."""

from curlora.report.html.page import as_html

__all__ = ["as_html"]
