import csv
import io
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from rich.console import Console

from curlora.analysis.intervals import Estimate
from curlora.config import load_experiment
from curlora.report.formats import as_csv, as_latex, as_markdown
from curlora.report.html import as_html
from curlora.report.html.charts import Point
from curlora.report.html.figures import frontier
from curlora.report.report import Report
from curlora.report.score_tables import published_tables
from curlora.report.tables import Cell, magnitude_cell
from curlora.report.terminal import show
from curlora.store.types import Stage
from tests.analysis.synthetic import answers, make_records, make_run, two_tasks


def as_text(report, width=120, **options):
    console = Console(file=io.StringIO(), width=width, markup=False, color_system=None, **options)
    show(console, report)
    return console.file.getvalue()


FORMATS = (as_text, as_markdown, as_latex, as_csv, as_html)


def report_on(*runs, **manifest):
    return Report(make_records(runs, **manifest))


def test_the_answer_comes_first_and_the_papers_table_after_it():
    text = as_text(
        report_on(
            two_tasks("frozen", 0.7, 0.7, perplexity=(40, 40)),
            two_tasks("lora", 0.9, 0.6, perplexity=(40, 60)),
            two_tasks("curlora", 0.705, 0.7, perplexity=(40, 40)),
        )
    )
    lora, curlora, caveats, table, *_ = text.split("\n\n")
    assert re.fullmatch(
        r"lora: It learned more than frozen \(\+20.0 points.*It forgot .*\(-30.0 points.*"
        r"Perplexity rose from 40.00 to 60.00 \(1.50 times.*",
        lora,
    )
    assert re.search("no detectable gain over frozen.*no detectable forgetting", curlora)
    assert "no difference" not in text.lower()
    assert "seed variance is not included" in caveats
    assert re.search(r"majority +frozen +lora +curlora", table)
    assert re.search(r"a after b +0.500 +0.700 +0.600 +0.700", table)
    assert re.search(r"final perplexity +40.00 +60.00 +40.00", table)


def test_a_rise_that_only_the_correction_doubts_is_not_called_no_change():
    # On these logarithms t is 5.4 with 2 degrees of freedom: p is 0.03, and 0.1 for three methods.
    ends = {"lora": (1.43, 1.63, 1.96), "a": (0.99, 1, 1.02), "b": (0.98, 1, 1.01)}
    runs = [
        two_tasks(name, 0.7, 0.7, perplexity=(40, 40 * ratio), seed=seed)
        for name, ratios in ends.items()
        for seed, ratio in enumerate(ratios)
    ]
    lora, other, *_ = as_text(report_on(*runs)).split("\n\n")
    assert re.search("Perplexity may have risen from 40.00 to 66.37 .*before correction", lora)
    assert "no detectable change" in other
    assert "no detectable change" not in lora


def test_many_methods_fit_80_columns_with_no_number_cut(large_report):
    text = as_text(large_report, 80, force_terminal=True)
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text
    final = " ".join(line for line in text.splitlines() if line.startswith("final perplexity"))
    assert len(re.findall(r"\d+\.\d\d\b", final)) == len(large_report.study.leading) == 8
    assert text.startswith("Of 3 settings of lora-16, lora-16-lr0.0003 had the best average score")
    assert "Of 6 runs, 1 diverged" in text


def test_methods_by_orders_with_the_deviation_over_seeds():
    scores = {(0, 0): 0.6, (1, 0): 0.8, (0, 1): 0.5, (1, 1): 0.5}
    runs = [two_tasks("m", x, x, seed=seed, order=order) for (seed, order), x in scores.items()]
    cells = [("0.700", "0.141"), ("0.500", "0.000"), ("0.600", "0.071")]
    row = " & ".join(rf"{mean} {{\scriptsize $\pm${deviation}}}" for mean, deviation in cells)
    assert f"m & {row} \\\\" in as_latex(report_on(*runs))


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
    assert r"=1+1 \<b\>x\</b\> \[red\]\$a\_b\$ 5% \| \\input{x}" in as_markdown(report)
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
        (checkpoints, ["w after step-200", "it fell from the untrained model (-40.0 points"]),
        (generation, ["a (log likelihood) after b", "earlier tasks (-1.000,", "[mixed-scales]"]),
    ],
)
def test_unusual_records_in_every_format(records, phrases):
    report = Report(records())
    text, *others = (show(report) for show in FORMATS)
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert not any(re.search(r"\b(nan|None)\b", output) for output in (text, *others))


def test_the_frontier_leaves_out_what_is_beaten_on_both():
    points = [Point(0.7, 0.0), Point(0.75, 0.2), Point(0.8, 0.05), Point(0.9, 0.1), Point(0.6, 0.0)]
    assert [point.x for point in frontier(points)] == [0.7, 0.8, 0.9]


def test_the_published_table_is_marked_when_the_set_up_differs():
    paper = load_experiment("paper-gpt2")
    [settings] = [method.settings() for method in paper.methods if method.name == "lora-16"]
    names = [task.name for task in paper.tasks]
    matrix = [dict.fromkeys(names[:stage], 0.75) for stage in (1, 2, 3)]
    run = make_run("lora-16", matrix, settings=settings, perplexity=(9, 9))
    records = make_records([run], published="gpt2-large")
    manifest = records.manifest
    manifest.model.name = paper.model.name
    manifest.texts[0].name, manifest.texts[0].window = "wikitext2", 256
    manifest.texts[0].scored_tokens = 255
    for info, task in zip(manifest.tasks, paper.tasks, strict=True):
        info.settings = task.model_dump(
            mode="json", exclude_defaults=True, exclude={"name", "training"}
        )

    [same] = published_tables(Report(records))
    label, _, _, ours, *_ = same.rows[5]
    assert (label.text, ours.text, ours.detail) == (
        "mrpc after sentiment140",
        "0.750",
        "paper 0.73",
    )
    assert "arXiv:2408.14572" in same.note and "NOT THE SAME" not in same.title

    manifest.model.name = "tiny"
    settings["training"]["sst2"]["epochs"] = 1
    manifest.tasks[0].settings["train"]["limit"] = 10
    [other] = published_tables(Report(records))
    assert "NOT THE SAME" in other.title
    assert re.search(r"the model \(tiny.*mrpc's rows or labels and `epochs`\.", other.note)


@pytest.mark.parametrize(
    ("value", "low", "high", "shown"),
    [
        (1.1143, 1.1108, 1.1178, ("1.11", "1.11-1.12")),
        (1.008, 1.0052, 1.0109, ("1.008", "1.005-1.011")),
    ],
)
def test_a_ratio_is_rounded_as_its_interval_is(value, low, high, shown):
    assert magnitude_cell(Estimate(value=value, low=low, high=high, seeds=1)) == Cell(*shown)
