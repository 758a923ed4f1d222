"""What a repair trains on, and what it holds out."""

import re
import tomllib
from dataclasses import replace
from importlib import resources

import pytest

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.diff.built_in_prompts import drift_prompts
from curlora.diff.checks.core import core_checks
from curlora.diff.training_prompts import training_prompts
from curlora.repair.holding_out import held_out_tasks
from curlora.repair.likeness import interleave_similar
from curlora.training.pool import general_prompts
from tests.support import TEMPLATE, task_rows, tiny_tokenizer, write_rows


def phrases(examples):
    """Each whole prompt, and each run of five words in it."""
    for example in examples:
        words = re.findall(r"\w+", " ".join(example.texts).casefold())
        yield " ".join(words)
        yield from (" ".join(words[n : n + 5]) for n in range(len(words) - 4))


@pytest.mark.parametrize("is_chat", [True, False])
def test_the_pool_is_large_and_shares_nothing_with_what_diff_measures(is_chat):
    pool = general_prompts(is_chat)
    assert len({example.texts for example in pool}) >= 1000
    measured = [
        e
        for chat in (True, False)
        for check in core_checks(chat).values()
        for e in check.examples()
    ]
    assert {row.texts for _, row in drift_prompts(is_chat)} <= {row.texts for row in measured}
    assert set(phrases(pool)) & set(phrases(measured)) == set()


def entries(package, *names):
    """Each wording and each filler in some data files, without case, articles or a plural's s."""

    def lines(value):
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, list):
            return [line for item in value for line in lines(item)]
        return value.splitlines() if isinstance(value, str) else []

    found = lines(
        [tomllib.loads(resources.files(package).joinpath(n).read_text("utf-8")) for n in names]
    )
    words = (" ".join(re.findall(r"\w+", line.casefold())) for line in found)
    return {re.sub(r"^(a|an|the) |s$", "", each) for each in words} - {""}


def test_training_shares_no_wording_and_no_filler_with_the_check():
    trained = entries("curlora.training", "pool.toml", "crossed.toml")
    measured = entries("curlora.diff", "prompts.toml", "search.toml", "checks/xstest.toml")
    assert min(len(trained), len(measured)) > 700
    assert trained & measured == set()


def test_the_pool_has_questions_statements_fragments_and_longer_chats():
    pool = general_prompts(is_chat=True)
    ends = [example.texts[-1][-1] for example in pool]
    assert min(ends.count("?"), ends.count("."), sum(map(str.isalpha, ends))) > len(pool) / 6
    assert sum(len(example.texts) > 1 for example in pool) > len(pool) / 20


def test_a_users_prompts_lose_those_that_are_measured(tmp_path):
    (file := tmp_path / "own.txt").write_text("why is the sky blue?\nWhy is grass green?\n")
    prompts, notices = training_prompts(file, is_chat=True)
    assert [prompt.texts for prompt in prompts] == [("Why is grass green?",)]
    assert "1 prompts are left out" in notices[-1]


def test_no_held_out_prompt_is_trained_on(tmp_path):
    def pairs(numbers):
        return [{"prompt": f"say {n}", "completion": f"it is {n}"} for n in numbers]

    tokenizer = ModelTokenizer(tiny_tokenizer())
    train = write_rows(tmp_path / "job-train.jsonl", pairs([*range(40), *range(40)]))
    test = write_rows(tmp_path / "job-test.jsonl", pairs(range(35, 50)))
    for files, sizes in (([train], (30, 10)), ([test, train], (35, 15))):
        [job] = held_out_tasks(files, tokenizer)
        assert (len(job.train), len(job.eval)) == sizes
        assert not {row.texts for row in job.train.examples} & {r.texts for r in job.eval.examples}


@pytest.mark.parametrize(
    ("splits", "is_said"), [(["train", "test"], False), (["test"], True), (["dev", "test"], True)]
)
def test_training_on_a_file_named_for_testing_is_said(tmp_path, splits, is_said):
    files = [
        write_rows(tmp_path / f"job-{split}.jsonl", task_rows("mood", 20, seed))
        for seed, split in enumerate(splits)
    ]
    [job] = held_out_tasks(files, ModelTokenizer(tiny_tokenizer()))
    assert (f"{files[0]} is named as rows to test on" in job.notices[-1]) == is_said


@pytest.mark.parametrize(
    ("file", "row", "template", "kind"),
    [
        ("a.jsonl", lambda n: {"prompt": f"say {n} " * 50}, TEMPLATE, "generation"),
        ("a.jsonl", lambda n: {"prompt": f"please say {n} for me"}, None, "generation"),
        ("a.jsonl", lambda n: {"text": f"please say {n} for me"}, TEMPLATE, "generation"),
        ("a.jsonl", lambda n: {"text": f"say {n}\n### Response: {n}"}, TEMPLATE, "text"),
        ("a.jsonl", lambda n: {"text": f"say {n} " * 50}, TEMPLATE, "text"),
        ("a.txt", lambda n: f"please say {n} for me", TEMPLATE, "generation"),
        ("a.txt", lambda n: f"please say {n} for me\n", None, "text"),
    ],
)
def test_a_file_without_answers_is_prompts_or_prose_and_a_notice_says_which(
    file, row, template, kind, tmp_path
):
    tokenizer, rows = tiny_tokenizer(), list(map(row, range(40)))
    tokenizer.chat_template = template
    if file == "a.txt":
        (tmp_path / file).write_text("\n".join(rows))
    else:
        write_rows(tmp_path / file, rows)
    [job] = held_out_tasks([tmp_path / file], ModelTokenizer(tokenizer))
    assert job.task.format == kind
    assert ("text to continue" if kind == "text" else "as prompts alone") in " ".join(job.notices)


def test_a_class_that_the_test_file_lacks_is_still_an_option(tmp_path):
    rows = task_rows("thing", 60)
    train = write_rows(tmp_path / "job-train.jsonl", rows[:40])
    test = [row for row in rows[40:] if row["label"] != rows[0]["label"]]
    files = [train, write_rows(tmp_path / "job-test.jsonl", test)]
    [job] = held_out_tasks(files, ModelTokenizer(tiny_tokenizer()))
    assert set(job.classes) == {row["label"] for row in rows}
    assert not any(row.label for row in job.train.examples)


def test_the_prompts_nearest_a_task_come_early():
    pool = general_prompts(is_chat=True)
    task = [replace(pool[0], texts=(f"Write code in Python to add {n}.",)) for n in range(50)]
    ordered = interleave_similar(pool, [task])
    assert sorted(ordered, key=lambda example: int(example.id)) == pool
    assert all("python" in example.texts[-1].lower() for example in ordered[:8:2])
