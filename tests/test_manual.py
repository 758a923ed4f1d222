"""Every link in the README and the manual leads somewhere, and the README lists every page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))


def prose(page):
    text = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    return re.sub(r"`[^`]*`", lambda code: code[0].replace("](", ""), text)


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name
)
def test_each_link_leads_to_one_place(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchors(target).count(anchor) != 1)
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES) <= {target for target, _ in links(README)}


@pytest.mark.parametrize("name", ["own_adapter.py", "a_gem.py"])
def test_the_manual_shows_the_examples_that_are_tested(name):
    code = (ROOT / "examples" / name).read_text(encoding="utf-8").split('"""')[2].strip()
    assert code in (ROOT / "docs/own-methods.md").read_text(encoding="utf-8")
