"""Every score appears under a heading that is true of its method, whatever stages it trains."""

import csv
import io
import json
import re
from itertools import permutations

import pytest

import curlora
from curlora.config import load_experiment
from curlora.experiment.report.formats import as_csv, as_latex, as_markdown
from curlora.experiment.report.html import as_html
from curlora.experiment.report.published import published_tables
from curlora.experiment.report.score_tables import main_tables
from tests.experiment.analysis.synthetic import make_run
from tests.experiment.report.rendering import as_text, report_on
from tests.support import run

STAGES = {
    "plain": [["a"], ["b"], ["c"]],
    "backwards": [["c"], ["b"], ["a"]],
    "grouped": [["a", "b"], ["c"]],
    "together": [["a", "b", "c"]],
}
SCORES = {
    "plain": [{"a": 0.51}, {"a": 0.52, "b": 0.53}, {"a": 0.54, "b": 0.55, "c": 0.56}],
    "backwards": [{"c": 0.61}, {"c": 0.62, "b": 0.63}, {"c": 0.64, "b": 0.65, "a": 0.66}],
    "grouped": [{"a": 0.71, "b": 0.72}, {"a": 0.73, "b": 0.74, "c": 0.75}],
    "together": [{"a": 0.81, "b": 0.82, "c": 0.83}],
}
TRUTH = {
    (method, task, " + ".join(stage), score)
    for method, stages in STAGES.items()
    for stage, scores in zip(stages, SCORES[method], strict=True)
    for task, score in scores.items()
}
"""Each (method, task, stage, score) that a report of all four methods must show."""


def staged(kind, method=None, **info):
    settings = {"adapter": "lora", "strategy": [{"name": f"mine.py:{kind}"}]}
    info = {"tasks": [*"abc"], "perplexity": (9, 12), "settings": settings} | info
    return make_run(method or kind, SCORES[kind], trains=STAGES[kind], **info)


def table_scores(report):
    return {
        (method, *row[0].text.split(" after "), float(cell.text))
        for table in main_tables(report)
        for row in table.rows
        for method, cell in zip(table.header[2:], row[2:], strict=True)
        if " after " in row[0].text and cell.text != "-"
    }


def test_tables_and_their_headings_do_not_depend_on_the_order_of_methods():
    for methods in permutations(STAGES):
        report = report_on(*map(staged, methods))
        assert table_scores(report) == TRUTH
        assert [table.title for table in main_tables(report)] == [
            "Accuracy after each stage (a > b > c)",
            "Accuracy after each stage (a + b > c)",
            "Accuracy after each stage (a + b + c)",
            "Accuracy after each stage (c > b > a)",
            "Metrics",
        ]


@pytest.mark.parametrize("written", [as_text, as_markdown, as_latex, as_html])
def test_no_format_loses_a_score(written):
    text = written(report_on(*map(staged, STAGES)))
    assert [score for *_, score in TRUTH if f"{score:.3f}" not in text] == []
    assert text.count("final perplexity") == len(STAGES)


def test_charts_and_heat_maps_name_each_methods_own_stages():
    page = as_html(report_on(*map(staged, STAGES)))
    tooltips = re.findall(r"<title>(\w+), ([abc +]+): (0\.[5-8]\d)</title>", page)
    assert {(m, stage, float(x)) for m, stage, x in tooltips} == {(m, s, x) for m, _, s, x in TRUTH}
    for method in ("plain", "backwards", "grouped"):
        [grid] = re.findall(rf"<caption>{method}</caption>(.*?)</table>", page, re.DOTALL)
        assert re.findall('"row">(.*?)</th>', grid) == [" + ".join(s) for s in STAGES[method]]


def test_seeds_with_different_stages_are_not_averaged_under_one_name():
    report = report_on(staged("plain", "m"), staged("grouped", "m", seed=1))
    expected = {("m", *rest) for method, *rest in TRUTH if method in ("plain", "grouped")}
    rows = csv.DictReader(io.StringIO(as_csv(report)))
    found = [row for row in rows if row["measure"] == "accuracy"]
    assert {(r["method"], r["task"], r["after"], float(r["value"])) for r in found} == expected
    assert table_scores(report) == expected
    assert "Perplexity rose from 9.00 to 12.00" in as_text(report)


def test_the_key_to_the_task_orders_says_who_departs_from_them():
    other = {"order": 1, "tasks": [*"cba"]}
    runs = [staged("plain"), staged("backwards", "plain", **other)]
    runs += [staged("backwards"), staged("plain", "backwards", **other)]
    *sequences, _, by_order, _ = main_tables(report_on(*runs))
    assert [(table.title.partition(", ")[2], *table.header[2:]) for table in sequences] == [
        ("order 0 (a > b > c)", "plain"),
        ("order 0 (c > b > a)", "backwards"),
        ("order 1 (c > b > a)", "plain"),
        ("order 1 (a > b > c)", "backwards"),
    ]
    assert "Order 0: a > b > c. In order 0, backwards trained c > b > a." in by_order.note


def test_the_page_gives_the_order_that_was_trained():
    assert re.search('"facts">.*c → b → a', as_html(report_on(staged("backwards"))))


def test_the_published_table_leaves_out_a_method_with_other_stages():
    names = [task.name for task in load_experiment("paper-gpt2").tasks if not task.watch]
    matrix, trains = [dict.fromkeys(names, 0.75)] * 3, [[name] for name in reversed(names)]
    backwards = make_run("m", matrix, trains=trains, settings={"adapter": "lora", "rank": 16})
    [table] = published_tables(report_on(backwards, published="gpt2-large"))
    assert {cell.text for row in table.rows for cell in row[1:]} == {"-"}


class Backwards(curlora.Strategy):
    def stages(self, tasks):
        return [[task] for task in reversed(tasks)]


def test_a_real_run_with_a_users_stages(cli, experiment, tmp_path):
    lora = {"adapter": "lora", "rank": 2}
    experiment["methods"] = [lora, lora | {"name": "mine", "strategy": Backwards}]
    run(experiment, tmp_path / "out")
    printed = cli("report", tmp_path / "out").out
    plain, own = (block for block in printed.split("\n\n") if "after each stage" in block)
    labels = r"(?m)^\w+ after (?:mood|thing)"
    assert re.findall(labels, plain) == ["mood after mood", "thing after thing", "mood after thing"]
    assert re.findall(labels, own) == ["thing after thing", "mood after mood", "thing after mood"]
    assert ("mine" in plain, "mine" in own) == (False, True)
    _, mine = json.loads((tmp_path / "out" / "results.json").read_text())["methods"]
    assert {score["stage"]: score["after"] for score in mine["scores"]} == {1: "thing", 2: "mood"}
