"""The tables of the study `cures`, on outcomes whose right cells are worked out by hand."""

from studies.cures import figures
from studies.cures.outcomes import Audited, Outcome


def outcome(remedy, damage, gain, *, task="facts", seed=0, setting=1, verdict=None, taken=0.08):
    audit = Audited(
        score=0.2 + gain / 2,
        later_score=0,
        kl={"unrelated": damage / 2, "quoting": damage},
        taken_over={"unrelated": 0, "quoting": taken},
    )
    run = {"task": task, "seed": seed, "remedy": remedy, "setting": setting, "verdict": verdict}
    times = {"seconds": 30, "plain_seconds": 20}
    return Outcome(**run, **times, audit=audit, plain_score=0.7, base_score=0.2)


def texts(table):
    return [[cell.text for cell in row] for row in table.rows]


def test_ours_is_set_against_the_best_remedy_on_the_task_that_keeps_the_gain():
    outcomes = [
        outcome("repair", 0.1, 1.0, verdict="intact"),
        outcome("repair", 0.3, 0.9, seed=1, verdict="broken"),
        outcome("repair", 9, 1.0, task="json", verdict="intact"),
        *(outcome("loses the task", 0.01, 0.5, seed=seed) for seed in (0, 1)),
        outcome("ran on another task", 0.02, 1.0, task="json"),
        *(outcome("worse", 0.9, 1.0, seed=seed) for seed in (0, 1)),
        outcome("scaled", 0.03, 0.6, setting=0.3),
        outcome("scaled", 0.5, 1.0, setting=0.5),
        outcome("scaled", 0.7, 1.0, setting=0.5, seed=1),
    ]
    assert texts(figures.aims(outcomes)) == [
        ["facts", "repair", "1 of 2", "4%", "0.20", "95%", "0.60 (scaled)", "1.50x"]
    ]


def test_the_headline_has_a_row_for_each_confirming_task_with_means_over_its_seeds():
    outcomes = [
        *(outcome("none", damage, 1.0, seed=seed) for seed, damage in enumerate((3, 4))),
        outcome("repair", 0.1, 0.6),
        outcome("repair", 0.3, 0.8, seed=1),
        outcome("scaled", 0.9, 1.0),
        outcome("repair", 9, 1.0, task="json"),
    ]
    assert texts(figures.headline(outcomes)) == [
        ["facts", "3.50 at 100%", "0.20 at 70%", "-", "0.90 (scaled, 1 of 2 seeds)"]
    ]


def test_each_confirming_run_is_counted_by_itself_and_an_aim_that_is_just_reached_is_met():
    outcomes = [
        outcome("repair", 0.15, 0.95, verdict="intact", taken=0.06),
        outcome("repair", 0.16, 1.0, seed=1, verdict="intact", taken=0),
        outcome("repair", 0.01, 0.94, seed=2, verdict="moved"),
        outcome("repair", 0.01, 1.0, task="json", verdict="intact", taken=0),
        outcome("protect", 0.01, 1.0, verdict="broken", taken=0),
        outcome("scaled", 0.01, 1.0, taken=0),
    ]
    assert texts(figures.aims_met(outcomes)) == [
        ["repair", "2 of 3", "2 of 3", "2 of 3", "2 of 3", "1 of 3"],
        ["protect", "0 of 1", "1 of 1", "1 of 1", "1 of 1", "0 of 1"],
    ]


def test_a_better_remedy_is_not_left_out_for_having_fewer_seeds():
    outcomes = [
        *(outcome("repair", 0.2, 1.0, seed=seed) for seed in (0, 1)),
        *(outcome("worse", 0.9, 1.0, seed=seed) for seed in (0, 1)),
        outcome("better", 0.3, 1.0),
    ]
    [row] = texts(figures.aims(outcomes))
    assert row[6] == "0.30 (better, 1 of 2 seeds)"


def test_protect_with_another_setting_counts_neither_as_a_rival_nor_towards_the_aims():
    outcomes = [
        outcome("protect", 0.1, 0.7, verdict="broken"),
        outcome("protect, lower weight", 0.12, 1.0, setting=0.1),
        outcome("scaled", 0.9, 1.0),
    ]
    [row] = texts(figures.aims(outcomes))
    assert row[4:7] == ["0.10", "70%", "0.90 (scaled)"]
    assert texts(figures.aims_met(outcomes))[1][4] == "0 of 1"


def test_remedies_are_compared_within_a_task_and_never_across_tasks():
    outcomes = [
        outcome("repair", 0.2, 0.7),
        outcome("repair", 0.4, 1.0, task="json"),
        outcome("scaled", 0.8, 1.0, task="json", setting=0.7),
        outcome("scaled", 0.6, 0.98, task="json", setting=0.5),
    ]
    table = figures.table(outcomes)
    assert table.header == ["remedy", "json (tuning)", "facts", "time"]
    assert texts(table) == [
        ["repair", "0.40 at 100%", "0.20 at 70%", "1.50x"],
        ["scaled", "0.60 at 98%", "-", "1.50x"],
    ]


def test_the_old_repair_is_shown_only_beside_a_repair_of_the_same_adapter():
    trained_again = outcome("repair of 89ee8d9", 0.9, 1.0, task="json")
    outcomes = [
        outcome("repair", 0.1, 0.7),
        outcome("repair", 0.2, 0.8, seed=1),
        outcome("repair of 89ee8d9", 0.5, 0.9, seed=1).model_copy(update={"seconds": 90}),
        outcome("repair", 0.3, 1.0, task="json"),
        trained_again.model_copy(update={"plain_seconds": 21}),
    ]
    assert texts(figures.against_old_repair(outcomes)) == [
        ["facts", "89ee8d9", "4%", "0.50", "90%", "90"],
        ["facts", "today's", "4%", "0.20", "80%", "30"],
    ]
    assert texts(figures.table(outcomes))[1][2] == "0.50 at 90%"
