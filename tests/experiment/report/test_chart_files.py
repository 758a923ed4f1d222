"""Charts that are saved as files of their own."""

from xml.etree import ElementTree

import pytest

import curlora
from curlora.render.chart_files import as_svg
from curlora.render.charts import Chart, Point, Series, Style
from tests.support import run


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_every_chart_of_the_page_gets_a_file(experiment, tmp_path, cli):
    run(experiment, tmp_path / "out")
    count = (tmp_path / "out/report.html").read_text(encoding="utf-8").count('<svg class="chart"')
    files = curlora.save_charts(tmp_path / "out", out=tmp_path / "svg")
    assert len(files) == len(list((tmp_path / "svg").iterdir())) == count
    svg = (tmp_path / "svg/along-the-sequence-mood-accuracy.svg").read_text(encoding="utf-8")
    assert {"frozen", "lora-4", "curlora-4", "accuracy"} <= set(texts(svg))
    assert "var(" not in svg

    outcome = cli("report", tmp_path / "out", "--format", "pdf", "--out", tmp_path / "pdf")
    assert len(outcome.out.splitlines()) == count
    for file in (tmp_path / "pdf").iterdir():
        assert file.read_bytes().startswith(b"%PDF")
        assert b"/Font" in file.read_bytes()

    files[0].write_text("edited")
    with pytest.raises(curlora.InputError, match="new or empty folder"):
        curlora.save_charts(tmp_path / "out", out=tmp_path / "svg")
    assert files[0].read_text() == "edited"
    assert "Give --out" in cli("report", tmp_path / "out", "--format", "svg").err


def test_a_users_name_stays_text():
    name = "<script>a & b</script>\x1b"
    chart = Chart(name, "x", "y", [Series(name, Style.numbered(0), [Point(0, 0, tooltip=name)])])
    assert "<script>a & b</script> " in texts(as_svg([chart]))
