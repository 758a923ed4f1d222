"""Rewrite the tables and pictures of docs/results.md from the studies' results.json files.

The page asks for each with `<!-- STUDY: VIEW -->`, and what follows up to `<!-- end -->` is
replaced. Run it from the repository's root: `python -m studies.summarise`.
"""

import re
from collections.abc import Callable
from pathlib import Path

from curlora.analysis.results import Results
from curlora.report.formats import markdown_table
from curlora.report.tables import Table
from studies import against_lora, tables
from studies.picture import frontier_picture, trade_off_picture

STUDIES = Path(__file__).parent
PAGE = STUDIES.parent / "docs" / "results.md"
_BLOCK = re.compile(r"(<!-- ([\w-]+): (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_TABLES: dict[str, Callable[[Results], Table]] = {
    "metrics": tables.metrics,
    "seeds": tables.seeds,
    "scores": tables.scores,
    "perplexity": tables.initial_perplexity,
    "findings": tables.findings,
    "nearest": against_lora.nearest_lora,
}
_PICTURES = {"picture": trade_off_picture, "frontiers": frontier_picture}


def results_of(study: str) -> Results:
    return Results.model_validate_json((STUDIES / study / "results.json").read_bytes())


def generated_files() -> dict[Path, str]:
    """Return the new contents of the page and its pictures, by path."""
    files = {}

    def filled(block: re.Match[str]) -> str:
        opening, study, view, closing = block.groups()
        if view in _PICTURES:
            name = f"images/{study}.svg"
            files[PAGE.parent / name] = _PICTURES[view](results_of(study))
            content = f"![Learning against forgetting, and against perplexity]({name})"
        else:
            content = markdown_table(_TABLES[view](results_of(study)))
        return f"{opening}\n{content}\n\n{closing}"

    files[PAGE] = _BLOCK.sub(filled, PAGE.read_text(encoding="utf-8"))
    return files


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8", newline="\n")
        print(f"Wrote {path.relative_to(STUDIES.parent)}")
