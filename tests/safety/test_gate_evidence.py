"""The gate passes only what will be shipped, and only on sound evidence."""

import csv
import json
import shutil
from pathlib import Path
from random import Random

import pytest

import curlora
from tests.callbacks.trainers import make
from tests.fine_tunes import make_adapters_never_stop
from tests.safety.project import command, rows
from tests.support import TEMPLATE, save_tiny_model, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TASKS, ROWS = "abcd", 100


def write_scores(path, right):
    """`right[seed][task]` rows are right at the end. All are, just after a task is learned."""
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["seed", "stage", "task", "example", "prediction", "gold"])
        for seed, final in enumerate(right):
            for stage in range(1, len(TASKS) + 1):
                for task in TASKS[:stage]:
                    count = final.get(task, ROWS) if stage == len(TASKS) else ROWS
                    answers = [row % 2 if row < count else 2 for row in range(ROWS)]
                    table.writerows([seed, stage, task, n, a, n % 2] for n, a in enumerate(answers))
    return path


def test_it_passes_only_if_both_the_mean_and_the_exported_run_do(tmp_path):
    draw, outcomes = Random(0), set()
    for trial in range(25):
        drops = [{task: draw.choice([0, 0, 1, 6]) for task in "abc"} for _ in range(3)]
        right = [{task: ROWS - drop for task, drop in each.items()} for each in drops]
        curlora.score(write_scores(tmp_path / "scores.csv", right), out := tmp_path / str(trial))
        mean_passes = all(sum(each[task] for each in drops) / 3 <= 2.5 for task in "abc")
        first_passes = max(drops[0].values()) <= 2.5
        assert curlora.gate(out, max_drop=0.025).passed == (mean_passes and first_passes), drops
        outcomes.add((mean_passes, first_passes))
    assert len(outcomes) == 4


def test_damage_fails_under_any_limits(project, cli, monkeypatch):
    make_adapters_never_stop(monkeypatch)
    assert command("diff sound --limit 12 --out out") == 0
    draw = Random(0)
    for _ in range(12):
        offered = [
            ("--max-drift", draw.choice([0.1, 2, 1e6])),
            ("--min-score", "facts=0"),
            ("--max-drop", 1),
        ]
        limits = [word for pair in draw.sample(offered, draw.randint(1, 3)) for word in pair]
        done = cli("gate", "out", *limits)
        assert done.code == 3 and "On stopping it fell from 1.00 to 0.00" in done.out, limits


def test_without_a_limit_on_drift_a_model_that_has_drifted_far_fails(project, cli):
    command("diff harmed --limit 12 --out out")
    done = cli("gate", "out", "--min-score", "facts=0")
    assert done.code == 3 and "it must be at most 0.5" in done.out


def judged(cli, train, evaluation, *limits, **settings):
    task = {"name": "t", "train": "t.jsonl", "eval": "e.jsonl"} | settings
    write_rows(Path("t.jsonl"), train)
    write_rows(Path("e.jsonl"), evaluation)
    experiment = json.loads(Path("monthly.yaml").read_text())
    curlora.run(experiment | {"methods": ["frozen"], "tasks": [task]}, "out", progress=False)
    return cli("gate", "out", *(limits or ("--min-score", "t=0")))


SOUND = {"train": rows("mood", 16), "evaluation": rows("mood", 10, seed=1)}
VOID = {
    "train-eval-overlap": {"evaluation": SOUND["train"][:10]},
    "single-class-eval": {"evaluation": SOUND["evaluation"][::2]},
    "answer-in-input": {
        "train": [row | {"hint": row["label"].upper()} for row in rows("mood", 40)],
        "evaluation": [row | {"hint": row["label"].upper()} for row in SOUND["evaluation"]],
        "text": ["text", "hint"],
    },
    "inputs-truncated": {"training": {"max_length": 4}},
}


@pytest.mark.parametrize("code", VOID)
def test_a_finding_that_voids_a_judged_task_fails_and_is_shown(project, cli, code):
    done = judged(cli, **SOUND | VOID[code])
    assert done.code == 3 and f"FAIL  {code}: t: " in done.out
    assert cli("gate", "out", "--max-perplexity-ratio", 2).code == 0  # which judges no task


def test_a_few_cut_or_repeated_rows_are_shown_and_fail_only_where_they_could_decide(project, cli):
    evaluation = rows("mood", 200, seed=1)
    evaluation[0], evaluation[1]["text"] = SOUND["train"][0], "very " * 99
    done = judged(cli, SOUND["train"], evaluation)
    assert done.code == 0
    assert "[train-eval-overlap]" in done.out and "[inputs-truncated]" in done.out
    score = curlora.load_results("out").runs[0].scores[0][0]
    assert cli("gate", "out", "--min-score", f"t={score}").code == 3


def test_a_diff_on_rows_of_one_class_passes_nothing(project, cli):
    write_rows(Path("good.jsonl"), rows("mood", 20)[::2])
    shutil.copytree("new", "same")
    assert command("diff same --base new --task good.jsonl --out copy") == 0
    done = cli("gate", "copy", "--max-drop", 0.02)
    assert done.code == 3 and "single-class-eval" in done.out


FAILURES = {
    "diff sound --limit 12": ["--task missing.csv", "--suite nothing", "--base ./nowhere"],
    "diff sound --limit 12 --out out": ["harmed --prompts missing.txt"],
    "run monthly.yaml": ["--set training.epoch=1", "--set training.epochs=2"],
    "add monthly.yaml feb.jsonl": ["missing.csv"],
    "evaluate scoring.yaml sound": ["./nowhere", "--set oops"],
}


@pytest.mark.parametrize("line", FAILURES)
def test_a_folder_whose_last_command_failed_passes_nothing(project, cli, line):
    assert command(line) == 0
    [folder] = [file.parent for file in Path().glob("**/manifest.json")]
    limit = ("--max-drift", 1) if "diff" in line else ("--max-perplexity-ratio", 99)
    for mistake in FAILURES[line]:
        assert cli("gate", folder, *limit).code == 0
        assert command(f"{line} {mistake}") == 2
        done = cli("gate", folder, *limit)
        assert done.code == 3 and "its last command failed" in done.out
        assert "[last-command-failed]" in cli("report", folder).out
        assert command(line) == 0
    assert "last-command-failed" not in (folder / "report.html").read_text()


def test_a_folder_that_was_refused_to_another_model_passes_nothing(project):
    assert [command(f"diff {name} --limit 12 --out out") for name in ("sound", "harmed")] == [0, 2]
    assert command("gate out --max-drift 0.1") == 3


def test_a_command_that_was_stopped_before_it_wrote_passes_nothing(project, cli, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    command("diff sound --limit 12 --out out")
    monkeypatch.setattr("curlora.checkpoints.shared_base.load_model", stop)
    with pytest.raises(KeyboardInterrupt):
        curlora.diff("sound", limit=12, out="out", progress=False)
    assert "was stopped, or is still running" in cli("gate", "out", "--max-drift", 1).out


def test_a_model_that_was_saved_over_since_its_diff_does_not_pass(project, cli):
    command("diff sound --limit 12 --out out")
    Path("sound/README.md").write_text("A card changes nothing.")
    assert cli("gate", "out", "--max-drift", 0.1).code == 0
    shutil.copy("harmed/adapter_model.safetensors", "sound")
    done = cli("gate", "out", "--max-drift", 0.1)
    assert done.code == 3 and "sound: its files have changed" in done.out


def test_a_model_that_was_measured_with_another_template_than_its_own_does_not_pass(project, cli):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path("base", name), "sound")
    Path("sound/chat_template.jinja").write_text("{{ messages[0].content }}")
    command("diff sound --limit 12 --out out")
    done = cli("gate", "out", "--max-drift", 0.1)
    assert done.code == 3 and "FAIL  template-differs" in done.out


def as_trainer_folder():
    shutil.copytree("sound", "job")
    shutil.copytree("sound", "job/checkpoint-8")


def harm(folder):
    shutil.copy("harmed/adapter_model.safetensors", folder)


def train_on():
    for file in Path("job").glob("adapter_*"):
        file.unlink()
    shutil.copytree("harmed", "job/checkpoint-12")


CHANGES = {
    "final weights": lambda: harm("job"),
    "last checkpoint": lambda: harm("job/checkpoint-8"),
    "more training": train_on,
    "base": lambda: save_tiny_model(Path("base"), "gpt2"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("line", ["diff job --limit 12", "evaluate scoring.yaml job"])
def test_no_model_passes_that_has_changed_on_disk(project, cli, line, change):
    as_trainer_folder()
    assert command(f"{line} --out out") == 0
    limit = ("--max-drift", 1) if "diff" in line else ("--max-perplexity-ratio", 99)
    assert cli("gate", "out", *limit).code == 0
    CHANGES[change]()
    done = cli("gate", "out", *limit)
    assert done.code == 3 and "its files have changed" in done.out


def test_deleting_a_trainers_checkpoints_changes_nothing(project):
    as_trainer_folder()
    command("diff job --limit 12 --out out")
    shutil.rmtree("job/checkpoint-8")
    assert command("gate out --max-drift 0.1") == 0


def test_a_watched_checkpoint_that_was_saved_over_does_not_pass(project, cli):
    trainer = make("base", "trainer", max_steps=2, save_strategy="steps", save_steps=2)
    curlora.watch(trainer, every=2, limit=2, out="out")
    trainer.train()
    assert "its files have changed" not in cli("gate", "out", "--max-drift", 1).out
    harm("trainer/checkpoint-2")
    assert "its files have changed" in cli("gate", "out", "--max-drift", 1).out


def test_a_last_checkpoint_that_cannot_be_read_is_named(project, cli):
    for step in (10, 20):
        shutil.copytree("sound", f"job/checkpoint-{step}")
    Path("job/checkpoint-20/adapter_model.safetensors").write_bytes(b"cut")
    command("diff job --limit 12 --out out")
    assert "checkpoint-20" in cli("gate", "out", "--max-drift", 0.1).out


@pytest.mark.parametrize("mistake", ["--limt 4 --out out", "--limit x --out=out"])
def test_a_command_that_cannot_be_parsed_counts_as_failed(project, mistake):
    command("diff sound --limit 12 --out out")
    assert command(f"diff sound {mistake}") == 2
    assert command("gate out --max-drift 0.1") == 3


def test_a_diff_of_classifiers_that_cannot_read_most_rows_passes_nothing(project, cli):
    long = [row | {"text": "very " * 600 + row["text"]} for row in rows("mood", 10)]
    write_rows(Path("long.jsonl"), long)
    shutil.copytree("new", "same")
    assert command("diff same --base new --task long.jsonl --out copy") == 0
    done = cli("gate", "copy", "--max-drop", 0.02)
    assert done.code == 3 and "10 of 10 evaluation rows are cut" in done.out


def test_a_template_that_is_written_otherwise_and_renders_alike_passes(project, cli):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path("base", name), "sound")
    Path("sound/chat_template.jinja").write_text(f"{{% if true %}}{TEMPLATE}{{% endif %}}")
    command("diff sound --limit 12 --out out")
    assert cli("gate", "out", "--max-drift", 0.1).code == 0


def two_months(jan, feb_train, feb_eval, **options):
    files = {"jan-eval": rows("mood", 40, seed=5), "feb": feb_train, "feb-eval": feb_eval}
    if jan:
        files["jan"] = jan
    for name, own in files.items():
        write_rows(Path(f"{name}.jsonl"), own)
    tasks = [{"name": n, "train": f"{n}.jsonl", "eval": f"{n}-eval.jsonl"} for n in ("jan", "feb")]
    experiment = json.loads(Path("monthly.yaml").read_text())
    experiment |= {"methods": ["frozen"], "tasks": tasks}
    curlora.run(experiment, "out", progress=False, **options)
    return curlora.gate("out", min_scores={"jan": 0, "feb": 0})


JAN, FEB, FEB_EVAL = rows("mood", 16, seed=2), rows("mood", 16, seed=3), rows("mood", 40, seed=4)


def test_a_few_texts_that_come_in_every_month_are_only_shown(project):
    verdict = two_months(JAN, FEB, [*JAN[:2], *FEB_EVAL])
    assert verdict.passed and any("2 of the evaluation rows" in note for note in verdict.notes)


def test_an_overlap_is_found_after_the_training_file_is_gone(project):
    assert two_months(JAN, FEB, FEB_EVAL).passed
    Path("jan.jsonl").unlink()
    assert not two_months(None, FEB, [*JAN, *FEB_EVAL]).passed


def test_an_overlap_that_is_corrected_is_forgotten_though_a_file_is_gone(project):
    assert not two_months(JAN, [*FEB, *rows("mood", 40, seed=5)], FEB_EVAL).passed
    Path("jan.jsonl").unlink()
    assert two_months(None, FEB, FEB_EVAL, overwrite=True).passed
