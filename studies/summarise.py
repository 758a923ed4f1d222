"""Rewrite the figures of the README and the manual from the studies' results.

A page asks for each with `<!-- STUDY: VIEW -->`, and what follows up to `<!-- end -->` is
replaced. Run it from the repository's root: `python -m studies.summarise`.
"""

import re
from collections.abc import Callable
from pathlib import Path

from curlora.render.markdown import markdown_table
from curlora.render.tables import ReportTable
from studies import against_lora, drift, published, tables
from studies.cures import figures as cures
from studies.cures.outcomes import read_outcomes
from studies.picture import frontier_picture, trade_off_picture
from studies.results import StudyResults

STUDIES = Path(__file__).parent
DOCS = STUDIES.parent / "docs"
PAGES = (STUDIES.parent / "README.md", DOCS / "diff.md", DOCS / "results.md")
_BLOCK = re.compile(r"(<!-- ([\w-]+): (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_VIEWS: dict[str, Callable[[StudyResults], ReportTable | str]] = {
    "headline": tables.headline,
    "metrics": tables.metrics,
    "seeds": tables.seeds,
    "scores": tables.scores,
    "published": published.beside_the_paper,
    "perplexity": tables.initial_perplexity,
    "classes": tables.all_classes,
    "parts": tables.head_or_model,
    "nearest": against_lora.nearest_lora,
    "cures": drift.cures,
    "drift": drift.by_seed,
    "diff": drift.as_printed,
    "answer": drift.changed_answer,
}
_CURES_TABLES = {
    "headline": cures.headline,
    "met": cures.aims_met,
    "aims": cures.aims,
    "table": cures.table,
    "old": cures.against_old_repair,
}
_PICTURES = {"picture": trade_off_picture, "frontiers": frontier_picture}


def results_of(study: str) -> StudyResults:
    return StudyResults.model_validate_json((STUDIES / study / "results.json").read_bytes())


def generated_files() -> dict[Path, str]:
    """Return the new contents of the pages and their pictures, by path."""
    files = {}

    def filled(block: re.Match[str]) -> str:
        opening, study, view, closing = block.groups()
        if (study, view) == ("cures", "picture"):
            files[DOCS / "images/cures.svg"] = cures.picture(read_outcomes())
            content = "![Damage against the gain that is kept](images/cures.svg)"
        elif study == "cures":
            content = markdown_table(_CURES_TABLES[view](read_outcomes()))
        elif view in _PICTURES:
            name = f"images/{study}.svg"
            files[DOCS / name] = _PICTURES[view](results_of(study))
            content = f"![Learning against forgetting, and against perplexity]({name})"
        else:
            shown = _VIEWS[view](results_of(study))
            content = markdown_table(shown) if isinstance(shown, ReportTable) else shown
        return f"{opening}\n{content}\n\n{closing}"

    for page in PAGES:
        files[page] = _BLOCK.sub(filled, page.read_text(encoding="utf-8"))
    return files


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8", newline="\n")
        print(f"Wrote {path.relative_to(STUDIES.parent)}")
