import re

import pytest

from curlora.config import load_experiment
from curlora.config.saving import as_yaml
from curlora.errors import InputError


def load_task(entry):
    return load_experiment({"model": "m", "methods": "lora", "tasks": [entry]}).tasks[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": "{text}"}, "prompt`: has no effect, since the format is `head`"),
        ({"answer": "a"}, "Set `format: generation`"),
        ({"format": "generation", "labels": ["a"]}, "labels`: has no effect"),
        ({"format": "label_words", "head": "h"}, "head`: has no effect"),
        ({"format": "label_words", "choices": "c", "words": {0: "a", 1: "b"}}, "own `choices`"),
        ({"format": "generation", "messages": "m", "prompt": "{a}"}, "`messages` is set"),
        ({"format": "generation", "metric": "log_likelihood", "stop": "."}, "nothing is generated"),
        ({"format": "generation", "metric": "exact"}, "file.py:function"),
        ({"format": "generation", "prompt": "{a}", "text": "b"}, "`prompt` names the columns"),
        ({"format": "generation", "prompt": "{a}", "truncate": "b"}, "is not in the prompt"),
        ({"format": "generation", "prompt": "{a"}, "write {{ or }}"),
        ({"format": "generation", "prompt": "{a.__class__}"}, "only have a column's name"),
        ({"format": "generation", "prompt": "Answer:"}, "names no column"),
        ({"format": "label_words", "labels": ["a", "b"], "words": {"a": "x", "c": "y"}}, "a, b"),
        ({"format": "label_words", "words": {"a": "x", "b": "x"}}, "one word for two classes"),
        ({"format": "generation", "eval": {"path": "e", "sample": "balanced"}}, "no classes"),
        ({"watch": True}, "never trained"),
        ({"train": None, "eval": "e.csv"}, "train`: is missing"),
        ({"eval": "e.csv", "holdout": 0.1}, "holdout`: has no effect"),
        ({"holdout": 1.5}, "a share below 1"),
        ({"train": ["a.csv", "b.csv"]}, "takes one file"),
        ({"train": {"path": "a", "config": "x"}}, "has no effect with `path`"),
        ({"train": {"hub": "a/b", "path": "a"}}, "give one of"),
        ({"train": {"hub": "glue"}}, "with its owner"),
        ({"train": {"hub": "a/b", "token": "secret"}}, "unknown key"),
        ({"train": "https://example.invalid/a.csv"}, "is a web address"),
        ({"train": {"path": "a", "encoding": "base64"}}, "is not an encoding"),
        ({"builtin": "squad", "format": "head"}, "can have the format `generation`"),
    ],
)
def test_a_tasks_mistake(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_task({"name": "t", "train": "a.csv", **settings})


def test_chats_need_no_format():
    task = load_task({"name": "help", "train": "chats.jsonl", "messages": "messages"})
    assert (task.format, task.chat) == ("generation", True)


def test_built_in_prompts_are_for_label_words_and_give_way_to_the_users():
    assert (load_task("mrpc").prompt, load_task("mrpc").words) == (None, None)
    watched = load_task({"name": "mrpc", "watch": True})
    assert watched.prompt.format(sentence1="a", sentence2="b") == (
        "Sentence 1: a\nSentence 2: b\nQuestion: Do both sentences mean the same thing?\nAnswer:"
    )
    assert watched.words == {"not_equivalent": "no", "equivalent": "yes"}
    own = load_task({"name": "mrpc", "watch": True, "prompt": "{sentence2}?", "labels": ["n", "y"]})
    assert (own.text, own.words) == (["sentence2"], None)
    assert load_task({"name": "squad", "prompt": "{question}"}).truncate is None


def test_a_users_file_is_not_mixed_with_the_built_in_task_of_its_name():
    task = load_task({"name": "cola", "train": "cola.csv"})
    assert (task.eval, task.text, task.labels) == (None, ["text"], None)


def test_the_saved_experiment_finds_the_same_files_from_its_own_folder(tmp_path):
    (tmp_path / "ours.py").touch()
    (tmp_path / "mine.yaml").write_text(r"""
        model: m
        methods:
          - {adapter: lora, strategy: [ours.py:Ours, {name: anchor, text: general.txt}]}
          - {adapter: curlora, start_from: {sweep: [first, second]}}
        tasks:
          - squad
          - {name: rte, watch: true}
          - {name: 2024-10-01, train: data\a.csv, format: generation, metric: ours.py:score}
          - {name: chat, train: {hub: a/b, limit: 9}, format: generation, messages: m}
    """)
    first = load_experiment(tmp_path / "mine.yaml")
    (out := tmp_path / "runs").mkdir()
    (out / "experiment.yaml").write_text(as_yaml(first, out, "abc"))
    assert str(tmp_path) not in (out / "experiment.yaml").read_text()
    again = load_experiment(out / "experiment.yaml")
    assert [again.tasks[n] for n in (0, 1, 3)] == [first.tasks[n] for n in (0, 1, 3)]
    plug_in, anchor = again.methods[0].strategies
    paths = [again.tasks[2].train.path, again.tasks[2].metric_function[0], plug_in.code.file]
    paths += [anchor.text.source.path, again.methods[2].start_from]
    names = ["data/a.csv", "ours.py", "ours.py", "general.txt", "second"]
    assert [path.resolve() for path in paths] == [tmp_path / name for name in names]
