"""Reading labels as classes, for one task and for tasks that share a head."""

import re

import pytest

import curlora
from curlora.data.tasks import load_eval
from curlora.errors import InputError
from tests.data.helpers import read_all, read_task, rows_with, write
from tests.support import task_rows


def labels_of(split):
    return [row.label for row in split.examples]


@pytest.mark.parametrize(
    "spellings",
    [["1.0", "0.0"], ["TRUE", "False"], [True, 0.0], ["1,0", " 0"], ["1E+00", "\uff10"]],
)
def test_numbers_match_however_they_are_spelled(spellings):
    assert labels_of(read_task(rows_with([1, 0]), eval=rows_with(spellings)).eval) == ["1", "0"]
    named = read_task(rows_with(spellings), labels=["no", "yes"])
    assert labels_of(named.train) == ["yes", "no"]


def test_a_class_keeps_its_usual_spelling_and_says_what_it_took_in():
    data = read_task(rows_with(["HR", "Hr.", "HR ", "NA", "007", "7", "1.10", "1.1"] * 2))
    assert data.classes == ["007", "1.1", "1.10", "7", "HR", "NA"]
    assert 'read the label "Hr." as "HR"' in data.notices[0]


def test_labels_can_keep_two_spellings_apart():
    data = read_task(rows_with("Aa"), labels={"A": "upper", "a": "lower"})
    assert labels_of(data.train) == ["upper", "lower"]


def test_the_digest_follows_the_labels_but_not_their_case():
    digests = [read_task(rows_with(it)).train.digest for it in ("ab", "AB", "ba")]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("train", "evaluation", "settings", "message"),
    [
        (
            "a b _",
            "a",
            {},
            'train.csv, line 4: the column "label" is empty. Fill it in, or set `sk',
        ),
        (
            "a b",
            "a c",
            {},
            'eval.csv, line 3: the column "label" holds "c", which was never trained',
        ),
        ("0 1", "-1 -1", {}, 'eval.csv: the column "label" is -1 in every row'),
        (
            "0 1 -1",
            "0",
            {"labels": ["a", "b"]},
            'line 4: the column "label" holds -1, which stands',
        ),
        (
            "0 1 2",
            "0",
            {"labels": ["a", "b"]},
            'line 4: the column "label" holds "2", and `labels`',
        ),
        ("a b c", "a", {"classes": ["a", "b"]}, '"c", which is not among the classes (a, b)'),
        ("a A a", "a", {}, 'train.csv: the column "label" is "a" in every training row'),
        ("1 2 3 4 5 6", "1", {}, "6 different values in 6 rows"),
        ("a b", "a", {"label": "Text"}, "both the text and the label"),
        ("a b", "a", {"classes": ["a", "A", "b"]}, '"a" and "A" are spellings of one label'),
    ],
)
def test_a_bad_label_is_placed(tmp_path, train, evaluation, settings, message):
    def file(name, labels):
        lines = (f"text {n},{label.strip('_')}\n" for n, label in enumerate(labels.split()))
        return write(tmp_path / name, "text,label\n" + "".join(lines))

    with pytest.raises(InputError, match=re.escape(message)):
        read_task(file("train.csv", train), eval=file("eval.csv", evaluation), **settings)


def test_a_totals_row_does_not_become_a_class_unnoticed():
    notices = read_task(rows_with([*"ab" * 6, 12])).notices
    assert notices == ('t.train, row 13: is the only row of the class "12".',)


def test_minus_one_is_a_class_beside_others():
    assert read_task(rows_with([-1, 1]), eval=rows_with([-1])).eval.counts == {"-1": 1}


def test_rows_are_only_skipped_on_request_and_are_counted():
    rows = [*rows_with(["a", None, "", "b"]), {"text": " ", "label": "a"}]
    with pytest.raises(InputError, match=r'row 5: the column "text" is empty.*skip_empty'):
        read_task(rows, skip_unlabelled=True)
    data = read_task(rows, skip_unlabelled=True, skip_empty=True)
    assert [row.id for row in data.train.examples] == ["0", "3"]
    assert "row 2: skipped for having no label (as in 1 more" in data.notices[0]
    assert "row 5: skipped for having no text" in data.notices[1]


def test_evaluation_rows_load_without_the_training_file(tmp_path):
    path = write(tmp_path / "train.csv", "text,label\nx,Up\ny,Down\n")
    data = read_task(path, eval={"rows": rows_with(["UP", "down"] * 9), "limit": 4})
    path.unlink()
    assert load_eval(data.task, data.classes, 0, None) == data.eval
    assert data.eval.counts == {"Down": 2, "Up": 2}


def month(name, train, evaluation, **more):
    sources = {"train": rows_with(train), "eval": rows_with(evaluation)}
    return {"name": name, "head": "tickets", **sources, **more}


def test_tasks_that_share_a_head_agree_on_its_classes():
    tasks = read_all(
        {"name": "old", "watch": True, "head": "tickets", "eval": rows_with(["REFUND"])},
        month("oct", ["Bug", "Sales"], ["bug"]),
        month("nov", ["refund", "BUG"], ["sales"]),
        month("dec", ["sales", "sales"], ["Refund"], classes=["sales", "refund"]),
    )
    assert list(tasks) == ["old", "oct", "nov", "dec"]
    assert tasks["oct"].classes == ["Bug", "Sales"]
    assert tasks["nov"].classes == tasks["dec"].classes == ["Bug", "Sales", "refund"]
    assert labels_of(tasks["nov"].train) + labels_of(tasks["nov"].eval) == [
        "refund",
        "Bug",
        "Sales",
    ]
    assert tasks["dec"].train.counts == {"Sales": 2}
    assert labels_of(tasks["old"].eval) == ["refund"]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([month("oct", "ab", "c"), month("nov", "ac", "c")], "never trained"),
        ([month("oct", "ab", "a", head="other"), month("nov", "ac", "b")], "never trained"),
        ([month("oct", "aa", "a")], "List the head's classes"),
        (
            [month("oct", "ab", "a"), month("w", "a", "a", watch=True, head="ticket")],
            "no task trains",
        ),
    ],
)
def test_a_head_only_knows_what_was_trained_on_it_before(tasks, message):
    with pytest.raises(InputError, match=message):
        read_all(*tasks)


def test_octobers_rows_are_scored_by_novembers_head(experiment, tmp_path):
    rows = task_rows("thing", 48)
    october = [row for row in rows if row["label"] != "tool"]
    november = [row | {"label": "TOOL"} for row in rows if row["label"] == "tool"]
    experiment |= {"methods": ["frozen"], "perplexity": None}
    experiment["training"] = {"epochs": 5, "batch_size": 8, "head_learning_rate": 0.1}
    experiment["tasks"] = [
        {"name": "oct", "head": "h", "train": october, "eval": october},
        {"name": "nov", "head": "h", "train": november, "eval": [*november, october[0]]},
    ]

    def scores(out):
        return curlora.run(experiment, tmp_path / out, progress=False).runs[0].scores

    # The model is frozen, so only the head can lose October: it learns to always answer "TOOL".
    (before, _), (after, latest) = scores("shared")
    assert before > 0.7 > 0.3 > after
    assert latest == pytest.approx(16 / 17)


def test_a_list_of_one_label_is_that_label_and_a_path_may_have_indexes():
    cells = [["b"], "['a']", ["a", "a"], "b"]
    rows = [{"text": str(n), "by": [{"said": [0, cell]}]} for n, cell in enumerate(cells)]
    for path in ("by.0.said.1", "by.-1.said.-1"):
        assert [row.label for row in read_task(rows, label=path).train.examples] == [*"baab"]


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "b", ["a", "b"]],
        ["a", "b", '["a", "b"]'],
        ["a", "b", "a|b"],
        ["a", "b", "B; a"],
        ["0", "2", "2,0"],
        ["c", "c", "a#b", "b#a"],
    ],
)
def test_several_labels_in_a_cell_are_refused(labels):
    with pytest.raises(InputError, match=r"row 3: .* holds several labels"):
        read_task(rows_with(labels))


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (["Austin, TX", "Dallas, TX", "C#"], {}),
        (["4", "4,5", "5"], {}),
        (["a", "a|b", "b"], {"classes": ["a", "a|b", "b"]}),
    ],
)
def test_a_class_may_have_a_separator_in_its_name(labels, settings):
    assert sorted(read_task(rows_with(labels), **settings).classes) == sorted(labels)


def test_fasttext_lines_are_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="is in fastText's format"):
        read_task(write(tmp_path / "a.train", "__label__a fine\n__label__b dull, bad\n"))
