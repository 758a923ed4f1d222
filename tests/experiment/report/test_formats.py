import csv
import io
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from curlora.experiment.report.formats import as_csv, as_latex, as_markdown
from curlora.experiment.report.html import as_html
from curlora.experiment.report.report import Report
from curlora.store.run_records import Stage
from tests.experiment.analysis.synthetic import answers, make_records, make_run, two_tasks
from tests.experiment.report.rendering import as_text, report_on

FORMATS = (as_text, as_markdown, as_latex, as_csv, as_html)


def test_the_csv_has_a_row_for_each_estimate():
    rows = list(csv.DictReader(io.StringIO(as_csv(report_on(two_tasks("m", 0.9, 0.6))))))
    values = {(row["stage"], row["task"], row["measure"]): float(row["value"]) for row in rows}
    assert values["2", "a", "accuracy"] == values["2", "a", "balanced_accuracy"] == 0.6
    assert values["", "", "backward_transfer"] == pytest.approx(-0.3)


def test_names_stay_text():
    name = "=1+1 <b>x</b> [red]$a_b$ 5% | \\input{x} \x1b[2J"
    report = report_on(make_run(name, [{name: 0.9}, {name: 0.6, "b": 0.9}]), name=name, note=name)
    report.study.records.inputs[name] = {str(row): name for row in range(200)}

    terminal = as_text(report, force_terminal=True)
    assert "[red]" in terminal and "\x1b" not in terminal
    assert r"=1+1 &lt;b&gt;x&lt;/b&gt; \[red\]\$a\_b\$ 5% \| \\input{x}" in as_markdown(report)
    assert "<b>" not in as_markdown(report)
    latex = re.sub(r"(?m)^%.*", "", as_latex(report))
    assert r"{[}red{]}\$a\_b\$ 5\% \textbar{} \textbackslash{}input\{x\}" in latex
    assert r"\input" not in latex and "\x1b" not in latex
    cells = [cell for row in csv.reader(io.StringIO(as_csv(report))) for cell in row]
    assert {cell[:5] for cell in cells if "1+1" in cell} == {"'=1+1"}
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(as_html(report))
    assert "q" in tags and "b" not in tags


def test_no_text_is_quoted_when_the_folder_keeps_none():
    def written(right):
        return replace(answers(right), predictions=["secret reply"] * 200, gold=["secret"] * 200)

    records = make_records(
        [two_tasks("m", written(0.9), written(0.6))], metrics={"a": "f1", "b": "f1"}
    )
    assert [show for show in FORMATS if "secret" in show(Report(records))] == []
    records.inputs = {"a": {"120": "the question"}}
    assert re.search("the question.*secret reply", as_html(Report(records)), re.DOTALL)


def unfinished():
    short = make_run("old", [{"a": 0.9}], status="unfinished")
    empty = make_run("new", [{}, {}], tasks=["a", "b"], status="failed", problem="out of memory")
    return make_records([short, empty, two_tasks("lora")])


def not_started():
    records = make_records([two_tasks("lora", status="unfinished")])
    records.runs[0].stages = [Stage(tasks=[task]) for task in "ab"]
    return records


def no_runs():
    return replace(make_records([two_tasks("lora")]), runs=[])


def checkpoints():
    matrix = [{"w": 0.7}, {"w": 0.4}]
    run = make_run("m", matrix, tasks=[], trains=[[], []], initial={"w": 0.8}, perplexity=(9, 12))
    run.stages[0].title, run.stages[1].title = "step-100", "step-200"
    return make_records([run])


def generation():
    def likelihood(mean):
        rows = answers(0.5)
        return replace(rows, scores=rows.scores + mean - 0.5, measures={"f1": rows.scores})

    run = make_run("m", [{"a": likelihood(-2)}, {"a": likelihood(-3), "b": 0.9}])
    run.stages[1].steps["anchor"] = run.stages[1].steps["loss"] * float("nan")
    return make_records([run], metrics={"a": "log_likelihood"})


@pytest.mark.parametrize(
    ("records", "phrases"),
    [
        (unfinished, ["new: 1 of 1 runs failed (seed 0): out of memory", "old: Of 1 run, 1 unfin"]),
        (not_started, ["none is done"]),
        (no_runs, ["There are no runs"]),
        (checkpoints, ["w after step-200", "It fell on w, which is never trained (-40.0 points"]),
        (generation, ["a (log likelihood) after b", "earlier tasks (-1.000,", "[mixed-scales]"]),
    ],
)
def test_unusual_records_in_every_format(records, phrases):
    report = Report(records())
    text, *others = (show(report) for show in FORMATS)
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert not any(re.search(r"\b(nan|None)\b", output) for output in (text, *others))
