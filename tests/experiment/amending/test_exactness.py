"""After any sequence of `add` and `amend`, the head is that of the corrected rows at once."""

import random
from pathlib import Path

import pytest

import curlora
from tests.experiment.amending.months import CUES, FOLDER, RIDGE, answers, head, rows, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_gives_the_head_of_the_corrected_rows(team, seed):
    draw = random.Random(seed)
    names = {name: name for name in CUES}
    learned, retired = rows(8, seed, list(CUES)), set()
    options = [{}, {"keep_weights": "last"}, {"store_text": False}][seed % 3]
    team.month(learned, **options)
    steps = ["add", "add", "rename", "merge", "remove", "remove", "retire"]
    for number, step in enumerate(draw.sample(steps, len(steps))):
        live = sorted({label for _, label in learned} - retired)
        old, other = draw.sample(live, 2)
        if step == "add":
            new = [*rows(4, f"{seed} {number}", list(CUES), names), *draw.sample(learned, 3)]
            team.month(new)
            learned += new
        elif step == "remove":
            draw.shuffle(learned)
            team.amend("--remove", write("wrong.csv", learned[:7]))
            learned = learned[7:]
        elif step == "retire":
            team.amend("--retire", old)
            retired.add(old)
        else:
            new = other if step == "merge" else f"class {number}"
            team.amend("--rename", f"{old}={new}")
            learned = [(text, new if label == old else label) for text, label in learned]
            names = {cue: new if name == old else name for cue, name in names.items()}
    team.assert_head_is_that_of(learned)
    [row] = curlora.predict(FOLDER, ["the cat"])
    assert row.probabilities.keys() == {label for _, label in learned} - retired
    assert team.cli("run", "tickets.yaml").code == 0
    team.assert_head_is_that_of(learned)


def test_earlier_stages_lose_the_rows_and_the_old_names_too(team):
    first, second = rows(8, 0), rows(8, 1)
    team.month(first)
    team.month(second)
    gone = write("gone.csv", [*first[10:14], *second[10:12]])
    team.amend("--remove", gone, "--rename", "joy=pets")
    kept = [*first[:10], *first[14:]]
    team.assert_head_is_that_of([(t, label.replace("joy", "pets")) for t, label in kept], stage=1)


def test_a_class_is_split_by_removing_its_rows_and_adding_them_anew(team):
    mixed = rows(8, 0, ("pets", "meals", "joy", "size"))
    first = [(text, label if label in ("joy", "size") else "home") for text, label in mixed]
    team.month(first)
    team.month([row for row in mixed if row[1] in ("pets", "meals")])
    said = team.amend("--remove", write("home.csv", [row for row in first if row[1] == "home"]))
    assert '"home" has no rows left' in said.out
    team.month(rows(2, 1))
    team.assert_head_is_that_of([*mixed, *rows(2, 1)])


def test_a_whole_month_can_be_taken_out(team):
    team.month(rows(8, 0))
    team.month(rows(8, 1))
    team.amend("--remove", write("first.csv", rows(8, 0)))
    assert not [*FOLDER.glob("runs/*/stage-1/weights*")]
    team.month(rows(8, 2))
    team.assert_head_is_that_of([*rows(8, 1), *rows(8, 2)])


def test_a_row_that_was_learned_twice_is_removed_once_for_each_line(team):
    first = rows(8, 0)
    team.month([*first, first[10]])
    assert "the other copies stay" in team.amend("--remove", write("one.csv", [first[10]])).err
    team.assert_head_is_that_of(first)
    assert "line 3: is listed more often" in team.refused(
        "--remove", write("2.csv", [first[10]] * 2)
    )


def test_texts_alone_take_out_every_copy_under_any_label(team):
    first = rows(8, 0)
    team.month([*first, first[10], (first[10][0], "joy")])
    team.amend("--remove", write("texts.csv", [first[10][:1]], ["text"]))
    team.assert_head_is_that_of([*first[:10], *first[11:]])


def test_a_row_may_have_its_first_label_or_its_present_one(team):
    first = rows(8, 0)
    team.month(first)
    team.amend("--rename", "pets=animals")
    team.amend("--remove", write("two.csv", [first[9], (first[12][0], "Animals")]))
    kept = [row for row in first if row not in (first[9], first[12])]
    team.assert_head_is_that_of([(t, label.replace("pets", "animals")) for t, label in kept])


def test_a_run_that_is_trained_later_learns_the_corrected_rows(team):
    team.month(rows(8, 0), keeps_files=True)
    team.month(rows(8, 1), keeps_files=True)
    team.amend("--remove", write("gone.csv", rows(8, 0)[10:15]), "--rename", "joy=pets")
    other = {"methods": [RIDGE | {"name": "again"}]}
    curlora.run("tickets.yaml", FOLDER, overrides=other, progress=False)
    texts = [text for text, _ in rows(2, 5)]
    amended, anew = (curlora.predict(FOLDER, texts, method=name) for name in ("ridge", "again"))
    for one, another in zip(amended, anew, strict=True):
        assert one.probabilities == pytest.approx(another.probabilities, abs=1e-3)


def test_stored_scores_are_those_of_the_amended_head(team):
    tests = [rows(5, 10), rows(5, 11)]
    team.month(
        [
            (text, "meals") if n < 15 else (text, label)
            for n, (text, label) in enumerate(rows(8, 0))
        ],
        tests[0],
    )
    team.month(rows(2, 1), tests[1])
    wrong = [(text, "meals") for text, label in rows(8, 0)[:15] if label != "meals"]
    before = curlora.load_results(FOLDER).runs[0].scores[-1]
    team.amend("--remove", write("wrong.csv", wrong), "--retire", "joy")
    expected = []
    for test in tests:
        texts, labels = zip(*(row for row in test if row[1] != "joy"), strict=True)
        expected.append(sum(a == b for a, b in zip(answers(list(texts)), labels, strict=True)) / 10)
    assert curlora.load_results(FOLDER).runs[0].scores[-1] == pytest.approx(expected) != before


def test_renaming_a_retired_class_brings_it_back(team):
    team.month(rows(8, 0), rows(4, 1))
    weights, scores = head()["joy"], curlora.load_results(FOLDER).runs[0].scores
    team.amend("--retire", "joy")
    team.amend("--rename", "joy=delight")
    assert "delight" in answers([text for text, _ in rows(4, 1)])
    assert head()["delight"].equal(weights)
    assert curlora.load_results(FOLDER).runs[0].scores == scores


def test_numbered_labels_keep_their_new_names_in_later_months(team):
    numbers = {"pets": "0", "meals": "1", "joy": "2"}
    task = {"name": "m", "head": "queue", "labels": list(numbers), "holdout": 3}
    task["train"] = write("m.csv", rows(8, 0, renamed=numbers))
    Path("tickets.yaml").write_text(str(team.settings | {"tasks": [task]}).replace("None", "null"))
    assert team.cli("run", "tickets.yaml").code == 0
    team.amend("--rename", "pets=animals")
    assert team.cli("add", "tickets.yaml", write("n.csv", rows(8, 1, renamed=numbers))).code == 0
    assert head().keys() == {"animals", "meals", "joy"}


@pytest.mark.parametrize("has_labels", [True, False])
def test_spellings_of_one_text_are_told_apart(team, has_labels):
    small, capital = ("cat dog drill", "pets"), ("Cat dog drill", "pets")
    team.month([*rows(8, 0), small])
    team.month([*rows(8, 1), capital])
    if has_labels:
        team.amend("--remove", write("a.csv", [small]))
        team.assert_head_is_that_of(rows(8, 0), stage=1)
        team.amend("--remove", write("a.csv", [capital]))
    else:
        team.amend("--remove", write("a.csv", [(7, small[0]), (8, capital[0])], ("id", "text")))
    team.assert_head_is_that_of([*rows(8, 0), *rows(8, 1)])


def test_an_emptied_class_that_gets_rows_again_is_trained_as_itself(team):
    team.month(rows(8, 0))
    team.amend("--remove", write("a.csv", [row for row in rows(8, 0) if row[1] == "joy"]))
    write("m1-train.csv", rows(8, 1))
    write("m1-test.csv", rows(2, 2))
    assert "amendments still apply" in team.cli("run", "tickets.yaml", "--overwrite").err
    team.assert_head_is_that_of(rows(8, 1))


def test_the_old_files_may_be_corrected_in_the_same_way(team, trained_stages):
    first, new_name = rows(8, 0), {"pets": "animals"}
    team.month(first, rows(3, 9), keeps_files=True)
    team.amend("--remove", write("a.csv", first[-2:]), "--rename", "pets=animals")
    write("m1-test.csv", rows(3, 9, renamed=new_name))
    assert team.cli("run", "tickets.yaml").code == 0
    write("m1-train.csv", rows(8, 0, renamed=new_name)[:-2])
    team.month(rows(8, 1, renamed=new_name))
    assert len(trained_stages) == 2
    team.assert_head_is_that_of([*rows(8, 0, renamed=new_name)[:-2], *rows(8, 1, renamed=new_name)])
    write("m1-train.csv", rows(8, 0, renamed=new_name)[:-3])
    assert team.cli("run", "tickets.yaml").code == 2


def test_excels_unicode_text_is_read_as_a_table(team):
    team.month(rows(8, 0))
    lines = ["text\tlabel", *map("\t".join, rows(8, 0)[-2:])]
    Path("a.txt").write_text("\r\n".join(lines), encoding="utf-16", newline="")
    team.amend("--remove", "a.txt")
    team.assert_head_is_that_of(rows(8, 0)[:-2])
