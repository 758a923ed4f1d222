import re

from curlora.config import load_experiment
from curlora.config.saving import task_settings
from curlora.experiment.report.formats import as_latex
from curlora.experiment.report.published import published_tables
from curlora.experiment.report.report import Report
from curlora.render.tables import metric_cell
from curlora.stats.intervals import Estimate
from tests.experiment.analysis.synthetic import make_records, make_run, two_tasks
from tests.experiment.report.rendering import report_on


def test_methods_by_orders_with_the_deviation_over_seeds():
    scores = {(0, 0): 0.6, (1, 0): 0.8, (0, 1): 0.5, (1, 1): 0.5}
    runs = [two_tasks("m", x, x, seed=seed, order=order) for (seed, order), x in scores.items()]
    cells = [("0.700", "0.141"), ("0.500", "0.000"), ("0.600", "0.071")]
    row = " & ".join(rf"${mean}$ {{\scriptsize $\pm {deviation}$}}" for mean, deviation in cells)
    assert f"m & {row} \\\\" in as_latex(report_on(*runs))


def test_a_figure_that_rounds_to_zero_has_no_minus():
    cell = metric_cell("forgetting", Estimate(value=-1e-4, low=-0.03, high=-1e-5, seeds=1))
    assert (cell.text, cell.detail) == ("0.000", "-0.030 to 0.000")


def test_the_published_table_is_marked_when_the_set_up_differs():
    paper = load_experiment("paper-gpt2")
    [settings] = [method.settings() for method in paper.methods if method.name == "lora-16"]
    trained = [task for task in paper.tasks if not task.watch]
    names = [task.name for task in trained]
    matrix = [dict.fromkeys(names[:stage], 0.75) for stage in (1, 2, 3)]
    run = make_run("lora-16", matrix, settings=settings, perplexity=(9, 9))
    records = make_records([run], published="gpt2-large")
    manifest = records.manifest
    manifest.model.name = paper.model.name
    manifest.texts[0].name, manifest.texts[0].window = "wikitext2", 256
    manifest.texts[0].scored_tokens = 255
    for info, task in zip(manifest.tasks, trained, strict=True):
        info.settings = task_settings(task)

    [same] = published_tables(Report(records))
    label, _, _, ours, *_ = same.rows[5]
    assert (label.text, ours.text, ours.detail) == (
        "mrpc after sentiment140",
        "0.750",
        "paper 0.73",
    )
    assert "arXiv:2408.14572" in same.note and "NOT THE SAME" not in same.title
    assert [(row[0].text, row[3].detail) for row in same.rows[-3:]] == [
        ("sentiment140-balanced after sentiment140", "not in the paper"),
        ("wikitext2-long before training", "not in the paper"),
        ("wikitext2-long after sentiment140", "not in the paper"),
    ]

    settings["training"]["only-watched"] = settings["training"]["sst2"] | {"eval_batch_size": 4}
    [watching] = published_tables(Report(records))
    assert watching == same

    manifest.model.name = "tiny"
    settings["training"]["sst2"]["epochs"] = 1
    manifest.tasks[0].settings["train"]["limit"] = 10
    [other] = published_tables(Report(records))
    assert "NOT THE SAME" in other.title
    assert re.search(r"the model \(tiny.*mrpc's rows or labels and `epochs`\.", other.note)
