"""`add` notices what needs amending, gives a command that works, and reports on the month."""

import re
import shlex

import pytest

import curlora
from tests.experiment.amending.months import FOLDER, answers, head, rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CODES = {"class-replaced", "texts-relabelled", "old-class-returns", "classes-indistinct"}


def findings():
    return {f.code: f.message for f in curlora.load_results(FOLDER).findings if f.code in CODES}


def follow(team, code):
    """Run the command in the only finding, which must then be gone."""
    assert findings().keys() == {code}
    command = re.search("`curlora (.*?)`", findings()[code])[1]
    assert team.cli(*shlex.split(command)).code == 0
    assert not findings()


def test_an_ordinary_month_and_one_of_only_new_classes_get_no_notice(team):
    team.month(rows(12, 0))
    team.month(rows(12, 1, ("pets", "meals", "joy", "size")))
    assert not findings()
    team.month(rows(12, 2, ("woe",)))
    assert not findings()


def test_a_renamed_class_is_noticed_before_it_is_learned(team):
    team.month(rows(12, 0))
    said = team.month(rows(12, 1, renamed={"pets": "my animals"})).err
    assert said.index('lacks "pets" and brings "my animals"') < said.index("done in")
    follow(team, "class-replaced")
    assert head().keys() == {"my animals", "meals", "joy"}
    team.month(rows(12, 2))
    follow(team, "old-class-returns")
    assert head().keys() == {"my animals", "meals", "joy"}


def test_a_new_class_that_is_unlike_the_missing_one_gets_no_notice(team):
    team.month(rows(12, 0))
    team.month([*rows(12, 1, ("meals", "joy")), *rows(12, 2, ("joy",), {"joy": "glee"})])
    assert "class-replaced" not in findings()


def test_a_split_class_is_to_be_retired(team):
    team.month(rows(12, 0, ("pets", "size", "meals", "joy"), {"size": "pets"}))
    team.month(rows(12, 1, ("pets", "size", "meals", "joy"), {"pets": "animals"}))
    follow(team, "class-replaced")
    assert "pets" not in curlora.predict(FOLDER, ["cat dog"])[0].probabilities


def test_corrected_rows_replace_their_old_labels(team):
    right = rows(12, 0)
    corrections = [row for row in right[:24] if row[1] == "pets"]
    team.month(
        [(t, "meals" if (t, label) in corrections else label) for t, label in right], rows(3, 8)
    )
    said = team.month(corrections, rows(3, 9), keeps_files=True).err
    assert '8 texts had been learned or held out under another label, such as "meals"' in said
    follow(team, "texts-relabelled")
    team.assert_head_is_that_of(right)


def test_two_names_for_one_class_cannot_be_told_apart(team):
    team.month(rows(12, 0), rows(10, 8))
    other_name = {"pets": "animals"}
    team.month([*rows(6, 1), *rows(12, 2, renamed=other_name)], rows(10, 9, renamed=other_name))
    follow(team, "classes-indistinct")
    assert len(head()) == 3


@pytest.mark.parametrize("settings", [{}, {"keep_weights": "last"}])
def test_the_report_opens_with_this_month_against_last(team, settings):
    old_test, test = rows(10, 8), rows(20, 9, ("pets", "size"))
    team.month(rows(4, 0), old_test, **settings)
    texts = [text for text, _ in (*test, *old_test)]
    labels = [label for _, label in (*test, *old_test)]
    before = answers(texts)
    said = team.month(
        [*rows(12, 1, ("pets", "size")), *rows(30, 2, ("joy",), {"joy": "meals"})], test
    )
    after = answers(texts)
    was, now = ([a == b for a, b in zip(each, labels, strict=True)] for each in (before, after))
    first = said.out.splitlines()[0]
    assert first.startswith("On the 40 held-out rows of m2, ridge is better than it was after m1")
    assert f"{sum(now[:40]) / 40:.3f} against {sum(was[:40]) / 40:.3f}" in first
    assert "New classes have 20 of those rows" in first
    joy = [sum(ok for ok, name in zip(e, labels, strict=True) if name == "joy") for e in (was, now)]
    assert f'"joy" ({joy[0]} to {joy[1]} of 10 right, confused with "meals")' in first


def test_the_command_covers_relabelled_texts_in_a_test_file(team):
    team.month(rows(12, 0), rows(3, 8))
    team.month(rows(12, 1), [(rows(12, 0)[0][0], "joy"), *rows(3, 9)], keeps_files=True)
    follow(team, "texts-relabelled")
    team.assert_head_is_that_of([*rows(12, 0)[1:], *rows(12, 1)])
