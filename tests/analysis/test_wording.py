from pathlib import Path

from curlora.analysis.wording import REMEDIES


def test_the_manual_lists_every_code():
    manual = (Path(__file__).parents[2] / "docs" / "report.md").read_text(encoding="utf-8")
    assert [code for code in REMEDIES if f"| `{code}` |" not in manual] == []
