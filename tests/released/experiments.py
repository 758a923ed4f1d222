"""Experiments with every adapter, strategy, format and plug-in, run through the public API alone.

The release ran these to make `folders.tar.xz`. Do not edit them: add new ones for a new release.
"""

import json
import shutil
from importlib import import_module
from pathlib import Path

import curlora
from tests.support import save_tiny_model, task_rows, write_prose, write_rows, write_task

USER_CODE = """\
import curlora


class Pull(curlora.Strategy):
    def __init__(self, weight=1.0):
        self.weight = weight

    def losses(self, learner, batch):
        return {"pull": self.weight * sum(p.square().sum() for p in learner.trainable().values())}


class Backwards(curlora.Strategy):
    def stages(self, tasks):
        return [[task] for task in reversed(tasks)]


def length(prediction, answers):
    return len(prediction)
"""
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TRAINING = {"epochs": 1, "batch_size": 4, "learning_rate": 0.01, "max_length": 48}


def write_inputs(folder):
    """Write the models, data and user code that the experiments read."""
    for name, seed in (("model", 0), ("other-model", 1)):
        save_tiny_model(folder / name, seed=seed, hidden_size=8, num_hidden_layers=1)
        (folder / name / "chat_template.jinja").write_text(TEMPLATE)
    for task in ("mood", "thing", "size"):
        write_task(folder, task, train=12, evaluate=6)
    rows = [
        row
        | {"answer": row["label"], "options": ["good", "bad"], "topic": str(number // 2)}
        | {
            "chat": [
                {"role": "user", "content": row["text"]},
                {"role": "assistant", "content": row["label"]},
            ]
        }
        for number, row in enumerate(task_rows("mood", 12))
    ]
    write_rows(folder / "answers.jsonl", rows)
    write_prose(folder, words=40)
    (folder / "anchor.txt").write_text("one two three four five six seven eight nine ten")
    (folder / "released_user_code.py").write_text(USER_CODE)


def run_all():
    """Run or resume every experiment. The working folder, which is importable, holds the inputs."""
    ours = import_module("released_user_code")
    common = {"model": "model", "training": TRAINING, "perplexity": {"source": "prose.txt"}}

    def run(name, **values):
        curlora.run(common | values, f"out/{name}", device="cpu", progress=False)

    def task(name, **settings):
        files = {"train": f"{name}-train.jsonl", "eval": f"{name}-eval.jsonl"}
        return {"name": name, **files, **settings}

    def lora(strategy):
        return {"adapter": "lora", "rank": 2, "strategy": strategy}

    heads = [task("mood"), task("thing")]
    adapters = [
        *("frozen", "probe", "full"),
        {"adapter": "lora", "rank": 2, "alpha": 2, "init": "rank", "target_modules": ["c_fc"]},
        {"adapter": "curlora", "rank": 2, "sampling": "norm", "smoothing": 1, "replacement": True},
        {"adapter": "peft", "config": {"peft_type": "LORA", "r": 2, "use_dora": True}},
    ]
    run("adapters", methods=adapters, tasks=heads)

    strategies = [
        *("sequential", "joint", "isolated", "replay", "ewc", "distill", "orthogonal"),
        {"name": "anchor", "passages": 2, "length": 6},
        [{"name": "replay", "size": 4}, {"name": "anchor", "text": "anchor.txt", "length": 6}],
        {"name": "released_user_code.py:Pull", "weight": 0.5},
        ours.Backwards,
    ]
    run("strategies", methods=[*map(lora, strategies)], tasks=heads)

    answers = {"train": "answers.jsonl", "format": "generation", "max_new_tokens": 2}
    in_words = [
        task("size", format="label_words", prompt="{text}\nSize:", normalize="tokens"),
        {"name": "pick", "train": "answers.jsonl", "format": "label_words", "choices": "options"},
        {"name": "chat", **answers, "messages": "chat", "metric": "exact_match", "group": "topic"},
        {"name": "own", **answers, "metric": "released_user_code.py:length", "stop": "."},
        {"name": "called", **answers, "metric": ours.length, "decoding": {"num_beams": 2}},
        {"name": "likely", "eval": "answers.jsonl", "format": "generation", "watch": True}
        | {"metric": "log_likelihood"},
    ]
    run("formats", methods=["frozen", lora([])], tasks=in_words)

    shared = [task("mood", head="one"), task("size", head="one", training={"epochs": 2})]
    run(
        "settings",
        methods=[lora([]) | {"learning_rate": {"sweep": [0.01, 0.02]}, "head_bias": True}],
        tasks=[*shared, {"name": "seen", "eval": "mood-eval.jsonl", "watch": True, "head": "one"}],
        perplexity={"source": "prose.txt", "window": 16, "stride": 8, "after_each_task": True},
        **{"seeds": [3], "orders": "all", "dev": 4, "select": "average_score"},
    )

    if not Path("saved").exists():
        curlora.export_model("out/strategies", "saved", method="lora-2", head=False)
        # An export names its base by an absolute path.
        config = json.loads(Path("saved/adapter_config.json").read_text())
        config["base_model_name_or_path"] = "model"
        Path("saved/adapter_config.json").write_text(json.dumps(config))
        Path("saved/README.md").unlink()
        shutil.copytree("out/strategies/runs/lora-2-seed0/stage-1", "earlier/stage-1")
    starts = [{"adapter": "lora", "start_from": start} for start in ("saved", "earlier/stage-1")]
    run("start-from", methods=starts, tasks=heads[1:])

    evaluated = common | {"tasks": in_words[:2]}
    curlora.evaluate(evaluated, ["saved", "other-model"], "out/evaluate", progress=False)


def stored_keys(out):
    """The stage and evaluation keys of each run in `out`, and each task's keys, read as JSON."""
    keys = {}
    for file in sorted(out.glob("*/manifest.json")):
        tasks = json.loads(file.read_text())["tasks"]
        keys[file.parent.name] = {t["name"]: [t["train_key"], t["scoring_key"]] for t in tasks}
    for file in sorted(out.glob("*/runs/*/run.json")):
        run = json.loads(file.read_text())
        for number, stage in enumerate([run["initial"], *run["stages"]]):
            name = f"{file.parts[-4]}/{run['id']}/stage-{number}"
            keys[name] = {part: stage[part] for part in ("key", "scores", "dev", "perplexity")}
    return keys
