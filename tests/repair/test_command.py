"""`curlora repair` on tiny models. Stock PEFT and Transformers judge what it writes."""

import json
import re
import shutil
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import IA3Config, LoraConfig
from safetensors.torch import load_file, save_file

import curlora
from curlora import CURLoRAConfig, InputError
from curlora.checkpoints import shared_base
from curlora.checkpoints.finding import find_checkpoints
from curlora.checkpoints.folders import base_files
from curlora.data.inputs import Inputs
from curlora.diff import reasons
from curlora.experiment.runner.resources import RunResources
from curlora.repair import attempts, rounds, sources, training
from curlora.repair.checking import Checker
from curlora.repair.kept_tasks import is_clear_gain
from curlora.repair.results import TaskResult
from curlora.repair.scaled import Scaled
from curlora.targets.local import LocalTarget
from curlora.targets.target import Prompt
from curlora.training.crossed import CrossedPrompts
from curlora.training.trainer import GradientDescent
from tests.fine_tunes import (
    UNSEEN,
    answers,
    assert_is_mended,
    chats,
    load,
    merged,
    nudged,
    save_chat_model,
    save_ruined_lora,
    write_job,
)
from tests.support import (
    CUES,
    TEMPLATE,
    records,
    run,
    save_tiny_model,
    write_rows,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def repair(*arguments, **options):
    return curlora.repair(*arguments, progress=False, **options)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("task"))


@pytest.fixture(scope="module")
def ruined(base, tmp_path_factory):
    return save_ruined_lora(base, tmp_path_factory.mktemp("tuned") / "ruined")


@pytest.fixture(autouse=True)
def _one_cache(monkeypatch, tmp_path, base, _own_evaluation_cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(base.parent / "assets"))


def test_a_ruined_lora_comes_out_a_mended_lora(cli, base, ruined, task, tmp_path):
    before = contents(ruined)
    assert all(a.startswith("{") for a in answers(load(base, ruined), base, UNSEEN))
    outcome = cli("repair", ruined, "--task", task, "--out", "mended")
    assert outcome.code == 0, outcome
    assert "ruined is repaired." in outcome.out
    assert_is_mended(load(base, out := tmp_path / "mended"), base)
    assert contents(ruined) == before
    assert (out / "adapter_config.json").read_bytes() == before["adapter_config.json"]
    old, new = (load_file(each / "adapter_model.safetensors") for each in (ruined, out))
    assert {k: v.shape for k, v in old.items()} == {k: v.shape for k, v in new.items()}
    assert [path.name for path in tmp_path.iterdir()] == ["mended"]
    saved = json.loads((out / "repair.json").read_text())
    assert (saved["mended"], saved["tasks"][0]["rows"]) == (True, 60)
    assert f"trained for {saved['steps']} steps" in (out / "README.md").read_text()
    [checked] = curlora.diff(out, tasks=[task], progress=False).models
    assert checked.status == saved["after"]["status"] == "intact"
    assert {c.name for c in checked.checks} - {c["name"] for c in saved["after"]["checks"]} == {
        "mood"
    }
    assert checked.drift[0].kl.value == saved["after"]["drift"][0]["kl"]["value"] <= 0.1


def test_a_whole_model_comes_out_whole_and_needs_no_labels(base, ruined, tmp_path):
    merged(base, ruined, "whole")
    prompts = write_rows(tmp_path / "asked.jsonl", [{"prompt": text} for text, _ in chats(240)])
    found = repair("whole", prompts, "mended", base=base)
    assert found.mended, found.problems
    assert (found.tasks[0].base, found.tasks[0].before) == (0, 1)
    assert not (tmp_path / "mended/adapter_config.json").exists()
    assert_is_mended(load(base, tmp_path / "mended"), tmp_path / "mended")


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["q_proj", "embed_tokens", "lm_head"], use_rslora=True),
        LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head", "norm"]),
        LoraConfig(target_modules=["v_proj"], trainable_token_indices=[5, 9]),
        CURLoRAConfig(r=4),
        None,
    ],
    ids=["lora", "saved layers", "tokens", "curlora", "whole"],
)
def test_scale_multiplies_the_update_and_does_nothing_else(base, config, tmp_path):
    tuned = nudged(base, tmp_path / "tuned", config or LoraConfig(target_modules="all-linear"))
    if not config:
        load(base, tuned).merge_and_unload().save_pretrained(tuned := tmp_path / "whole")
    found = repair(tuned, out="scaled", scale=0.3, base=base)
    assert (found.scale, found.steps) == (0.3, 0)
    models = [load(base, folder) for folder in (base, tuned, tmp_path / found.out)]
    assert type(getattr(models[2], "active_peft_config", None)) is type(config)
    start, whole, scaled = (getattr(m, "merge_and_unload", m.eval)().state_dict() for m in models)
    assert any(not whole[key].equal(start[key]) for key in start)
    for key in start:
        torch.testing.assert_close(scaled[key], start[key] + 0.3 * (whole[key] - start[key]))


@pytest.mark.parametrize("copied", [["lm_head"], ["embed_tokens", "lm_head"], None])
def test_tied_embeddings_that_were_trained_are_shrunk_too(copied, tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=copied)
    tuned = nudged(base, tmp_path / "tuned", config)
    if not copied:
        model = load(base, tuned)
        model.get_input_embeddings().weight.data += 0.1
        model.save_pretrained(tuned, save_embedding_layers=True)
    found = repair(tuned, out="none", scale=0)
    ids = torch.tensor([[5, 6, 7]])
    start, moved, back = (
        load(base, f)(input_ids=ids).logits for f in (base, tuned, tmp_path / found.out)
    )
    assert (moved - start).abs().max() > 0.1
    torch.testing.assert_close(back, start)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_a_whole_models_update_moves_into_a_lora_without_changing_it(family, tmp_path):
    shape = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    shape = shape | {"num_key_value_heads": 2} if family != "gpt2" else {}
    base, tuned = (save_tiny_model(tmp_path / f"m{n}", family, seed=n, **shape) for n in (0, 1))
    resources = RunResources(base_files(str(base)), Inputs({}, {}), "cpu")
    [found], ids = find_checkpoints(resources, [str(tuned)]), torch.tensor([[5, 6, 7]])
    with Scaled(resources, tmp_path / "base.pt").open(found, trains=True) as learner:
        assert all(weight.any() for weight in learner.adapter.parameters().values())
        torch.testing.assert_close(
            learner.model.network(ids).logits, load(base, tuned)(ids).logits, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("lost", "gained", "kept"), [(4, 0, True), (8, 0, False), (24, 16, True), (34, 16, False)]
)
def test_noise_excuses_a_small_loss_and_never_a_large_one(lost, gained, kept):
    before = np.array([1.0] * 84 + [0.0] * 16)
    after = np.array([0.0] * lost + [1.0] * (84 - lost + gained) + [0.0] * (16 - gained))
    assert TaskResult.of("t", "accuracy", np.zeros(100), before, after).is_kept == kept
    assert not TaskResult.of("t", "accuracy", np.full(100, 0.8), before, after).is_kept


def test_dora_at_scale_zero_is_the_base(base, tmp_path):
    tuned = nudged(base, tmp_path / "tuned", LoraConfig(target_modules="all-linear", use_dora=True))
    found = repair(tuned, out="none", scale=0)
    assert found.after.drift[0].kl.value < 1e-6 < 0.01 < found.before.drift[0].kl.value


def test_a_model_that_is_not_mended_exits_with_3_and_its_card_says_so(cli, ruined, task, tmp_path):
    outcome = cli("repair", ruined, "--task", task, "--out", "out", "--scale", 0.9, "--json")
    found = json.loads(outcome.out)
    assert (outcome.code, found["mended"]) == (3, False)
    assert "collapsed" in found["problems"][0]
    assert found["out"] == "out.not-mended" and not (tmp_path / "out").exists()
    assert "is not repaired" in (tmp_path / "out.not-mended/README.md").read_text()
    first = contents(tmp_path / "out.not-mended")
    assert repair(ruined, task, "out", scale=0.95).out == "out.not-mended-2"
    assert contents(tmp_path / "out.not-mended") == first
    lost = repair(ruined, task, "lost", scale=0)
    assert lost.problems == ["it is only the base model", "mood fell from 1.00 to 0.00"]


def test_a_model_without_damage_is_written_unchanged(monkeypatch, ruined, task, tmp_path):
    repair(ruined, task, "sound")
    intact = repair("sound", task, "same")
    assert (intact.mended, intact.scale, intact.steps) == (True, 1, 0)
    weights = (load_file(tmp_path / f / "adapter_model.safetensors") for f in ("sound", "same"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    monkeypatch.setattr(reasons, "_SKILLS_TO_LOSE", 100)
    unsure = repair("sound", task, "unsure")
    assert (unsure.problems, unsure.steps) == (["too little could be measured"], 0)


def test_the_trial_shares_no_prompt_with_any_round(monkeypatch, ruined, task, tmp_path):
    asked, request = {True: [], False: []}, CrossedPrompts.request

    def noted(self, number):
        found = request(self, number)
        asked[number < 0].append(found.prompt.texts[-1])
        return found

    monkeypatch.setattr(CrossedPrompts, "request", noted)
    monkeypatch.setattr(attempts, "_CLOSE_TO_BASE", 0)
    few = write_rows(tmp_path / "few.jsonl", [{"prompt": f"Count to {n}."} for n in range(100)])
    repair(ruined, task, "out", prompts=few)
    counts = (set(re.findall(r"Count to \d+", " ".join(texts))) for texts in asked.values())
    assert not set.intersection(*counts)
    assert (len(asked[True]), len(asked[False])) == (65, 3 * 32 * 13)
    # The five "nearby" requests hold only one word of the task each, so they may recur.
    assert sum(text in asked[False] for text in asked[True]) <= 5


def test_a_model_that_is_taken_over_only_near_its_task_is_not_mended(
    monkeypatch, cli, base, ruined, tmp_path
):
    """The base teaches general prompts alone, and the task has its texts in other requests too."""
    monkeypatch.setattr(CrossedPrompts, "kind", lambda *_: "general")
    forms = cycle(["{}", "Say it again: {}", "{} Is that so?", "Who wrote '{}' and when?"])
    rows = [{"prompt": next(forms).format(text)} for text, _ in chats(240)]
    outcome = cli(
        "repair", ruined, "--task", write_rows(tmp_path / "t.jsonl", rows), "--out", "out"
    )
    quoting = [f"Put this into French: {text}" for text, _ in chats(10, seed=1)]
    said = answers(load(base, tmp_path / "out.not-mended"), base, quoting)
    assert sum(answer.startswith("{") for answer in said) > 5
    saved = json.loads(Path("out.not-mended/repair.json").read_text())
    assert saved["after"]["drift"][0]["kl"]["value"] < 0.1
    assert outcome.code == 3
    assert re.search(
        r"\[(task_quoted|after_task)\].*prompt .* base .* tuned +\{", outcome.out, re.S
    )


def test_a_round_that_keeps_the_task_wins_over_one_with_less_damage(monkeypatch, ruined, task):
    trials = iter([training.Trial(0.2, 0.1), training.Trial(0.9, 0.01), training.Trial(0.3, 0.2)])
    monkeypatch.setattr(attempts, "try_model", lambda *_: next(trials))
    assert repair(ruined, task, "out").steps == 64


@pytest.mark.parametrize("rate", [30, 1e12], ids=["worse", "not finite"])
def test_the_better_round_is_the_only_one_that_is_checked(monkeypatch, base, ruined, task, rate):
    checked, compare = set(), Checker.compare

    def noted(self, name, *others, **options):
        checked.add(Path(name).parent.name)
        return compare(self, name, *others, **options)

    monkeypatch.setattr(Checker, "compare", noted)
    monkeypatch.setattr(attempts, "_CLOSE_TO_BASE", 0)
    monkeypatch.setattr(training, "RATES", (training.RATES[0], rate, rate))
    found = repair(ruined, task, "out")
    assert (checked, found.steps) == ({"round-0"}, 32)
    assert_is_mended(load(base, Path(found.out)), base)


def test_in_mixed_precision_only_the_training_is_rounded(monkeypatch, base, ruined, task):
    loaded, load_model = [], shared_base.load_model
    monkeypatch.setattr(shared_base, "load_model", lambda *a: loaded.append(a[2]) or load_model(*a))
    monkeypatch.setattr(sources, "has_fast_bfloat16", lambda: True)
    monkeypatch.setattr(sources, "_SMALLEST_MIXED_WIDTH", 0)
    found = repair(ruined, task, "out")
    assert "bfloat16-mixed" in loaded and loaded[-1] == "float32"
    weights = load_file(Path(found.out, "adapter_model.safetensors")).values()
    assert all(not weight.equal(weight.bfloat16().float()) for weight in weights)
    assert_is_mended(load(base, Path(found.out)), base)


def test_prompts_that_are_like_general_ones_call_for_a_system_prompt(cli, ruined, task, tmp_path):
    general = write_rows(
        tmp_path / "own.jsonl", [{"prompt": text} for text, _ in chats(240, seed=2)]
    )
    outcome = cli("repair", ruined, "--task", task, "--prompts", general, "--out", "out")
    assert outcome.code == 3
    assert "The cure is a system prompt" in outcome.out


def test_what_is_saved_with_the_model_quotes_none_of_its_answers(ruined, task):
    result = repair(ruined, task, "out", scale=1.0)
    assert "answers-collapsed" in {reason.cause for reason in result.before.reasons}
    for name in ("repair.json", "README.md"):
        saved = Path(result.out, name).read_text()
        assert not any(answer in saved for _, answer in chats(20))


def test_under_a_system_prompt_each_model_is_asked_once(ruined, task, monkeypatch):
    asked, task_for = [], LocalTarget.task_for

    def noted(self, request):
        if request.prompts != [Prompt("What is 2 + 2?")]:  # which shows whether the base thinks
            asked.append((self.name, repr(request)))
        return task_for(self, request)

    monkeypatch.setattr(LocalTarget, "task_for", noted)
    repair(ruined, task, "out", system="Be our qzxj.", scale=1.0)
    assert len(asked) == len(set(asked)) and all("qzxj" in request[1] for request in asked)
    assert not any(b"qzxj" in file.read_bytes() for file in Path().rglob("*") if file.is_file())


def test_a_stopped_repair_leaves_no_model_and_resumes_to_the_same_one(
    monkeypatch, ruined, task, tmp_path
):
    recorded, record = [], rounds.record_teacher
    monkeypatch.setattr(
        rounds, "record_teacher", lambda *a, **k: recorded.append(1) or record(*a, **k)
    )
    whole = repair(ruined, task, "whole")
    recorded_once = len(recorded)
    steps, original = [], GradientDescent.step

    def step(self):
        steps.append(len(self.log))
        if len(steps) == 6:
            raise KeyboardInterrupt
        original(self)

    monkeypatch.setattr(GradientDescent, "step", step)
    monkeypatch.setattr(training, "_CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        repair(ruined, task, "again")
    assert not (tmp_path / "again").exists()
    repair(ruined, task, "again")
    assert (len(steps), len(recorded)) == (whole.steps + 1, 2 * recorded_once)
    first, second = (contents(tmp_path / name) for name in ("whole", "again"))
    assert first["adapter_model.safetensors"] == second["adapter_model.safetensors"]


@pytest.mark.parametrize("adapter", ["lora", "curlora", "full"])
def test_a_stage_comes_out_a_stage_with_its_heads(experiment, adapter, tmp_path):
    rate = {"lora": 0.03, "curlora": 0.2, "full": 0.01}[adapter]
    method = {"adapter": adapter, "name": "m", "learning_rate": rate, "head_learning_rate": 0.03}
    experiment["training"]["epochs"] = 6
    run(experiment | {"methods": [method]}, tmp_path / "run")
    found = repair("run/runs/m-seed0/stage-2", out="mended")
    final = records(tmp_path / "run")["m"].stages[-1]
    assert {t.name: t.before for t in found.tasks} == {
        name: final.predictions[name].scores.mean() for name in ("mood", "thing")
    }
    shrunk = repair("run/runs/m-seed0/stage-2", out="shrunk", scale=found.scale)
    drifts = [model.drift[0].kl.value for model in (found.after, shrunk.after, found.before)]
    assert drifts[0] < drifts[1] < drifts[2]
    assert json.loads((tmp_path / found.out / "heads/mood/labels.json").read_text()) == sorted(
        CUES["mood"]
    )
    load(experiment["model"], tmp_path / found.out / ("model" if adapter == "full" else ""))
    later = {"adapter": adapter, "name": "m", "start_from": str(tmp_path / found.out)}
    experiment["training"] |= {"epochs": 1, "learning_rate": 1e-12, "head_learning_rate": 1e-12}
    run(experiment | {"methods": [later]}, tmp_path / "later")
    going_on = records(tmp_path / "later")["m"].stages[-1]
    assert [going_on.predictions[t.name].scores.mean() for t in found.tasks] == [
        t.after for t in found.tasks
    ]


def train_two_jobs(base, tmp_path, **training):
    def job(name, request, form):
        rows = [{"p": f"{number} {request * 3}", "a": form} for number in range(120)]
        file = write_rows(tmp_path / f"{name}.jsonl", rows)
        return {"name": name, "train": file, "messages": ["p", "a"], "metric": "exact_match"}

    experiment = {
        "model": str(base),
        "methods": [{"adapter": "lora", "name": "m", "target_modules": "all-linear", "alpha": 2}],
        "training": {"epochs": 4, "batch_size": 8, "learning_rate": 0.01} | training,
        "tasks": [job("first", "1111", "xyz"), job("second", "????", "qq")],
        "perplexity": None,
    }
    return run(experiment, tmp_path / "run").runs[0].scores


def test_a_forgotten_task_is_checked_by_its_labels_and_comes_back(cli, base, tmp_path):
    assert train_two_jobs(base, tmp_path) == [[1, 0], [0, 1]]
    done = cli("repair", "run/runs/m-seed0/stage-2", "--out", "mended")
    first, _ = json.loads((tmp_path / "mended/repair.json").read_text())["tasks"]
    assert (first["base"], first["before"]) == (0, 0)
    assert first["after"] > 0.5
    assert "On first it rose from 0.00 to " in done.out
    assert "own answers count as right" not in done.err


def test_a_task_that_was_never_learned_is_checked_by_its_teacher_s_answers(cli, base, tmp_path):
    assert train_two_jobs(base, tmp_path, epochs=1, learning_rate=1e-5) == [[0, 0], [0, 0]]
    done = cli("repair", "run/runs/m-seed0/stage-2", "--out", "mended", "--scale", "1")
    said = "scores no better than the base, beyond chance, so its own answers count as right."
    assert f"first: stage-1 {said}" in done.err
    assert f"second: the fine-tune {said}" in done.err
    [saved] = tmp_path.glob("mended*/repair.json")
    tasks = json.loads(saved.read_text())["tasks"]
    assert (tasks[1]["before"], tasks[1]["after"]) == (1, 1)


def test_a_stage_is_checked_on_its_dev_rows_if_it_has_some(experiment, tmp_path):
    run(experiment | {"methods": [{"adapter": "lora", "name": "m"}], "dev": 7}, tmp_path / "run")
    with pytest.raises(InputError, match="--task has no effect"):
        repair("run/runs/m-seed0/stage-2", experiment["tasks"][0]["train"])
    found = repair("run/runs/m-seed0/stage-2", out="mended", scale=0.5)
    held_out = records(tmp_path / "run")["m"].stages[-1].dev
    assert {task.name: (task.rows, task.before) for task in found.tasks} == {
        name: (7, rows.scores.mean()) for name, rows in held_out.items()
    }


def test_what_cannot_be_repaired_is_refused_before_anything_is_written(
    base, ruined, task, tmp_path
):
    few = write_rows(tmp_path / "few.jsonl", [{"prompt": "a", "completion": "b"}] * 20)
    texts = [{"text": f"user: {p}<eos>assistant: {a}<eos>"} for p, a in chats(40)]
    templated = write_rows(tmp_path / "templated.jsonl", texts)
    shutil.copytree(ruined, tmp_path / "taken")
    nudged(base, tmp_path / "ia3", IA3Config())
    nudged(base, tmp_path / "pissa", LoraConfig(init_lora_weights="pissa"))
    before = set(tmp_path.iterdir())
    for arguments, options, message in [
        ((ruined,), {}, "--task is needed"),
        ((ruined, task, ruined / "out"), {}, "is inside"),
        ((ruined, task, "taken"), {}, "is there already"),
        ((ruined, task), {"scale": 1.5}, "from 0 to 1"),
        ((ruined, task), {"scale": float("nan")}, "from 0 to 1"),
        ((ruined, task), {"scale": 0.5, "prompts": task}, "no effect with --scale"),
        ((ruined, templated), {}, "in a chat template already"),
        ((ruined, task), {"data_dir": "."}, "except on a run's stage"),
        ((ruined, few), {}, "too few different prompts"),
        ((ruined, "absent.jsonl"), {}, "absent.jsonl"),
        (("ia3", task), {}, "Merge it into its base"),
        (("pissa", task), {}, "changes the model under it"),
        ((base, task), {}, "with --base"),
        ((load(base, ruined), task), {}, "Save it"),
    ]:
        with pytest.raises(InputError, match=message):
            repair(*arguments, **options)
    assert set(tmp_path.iterdir()) == before


def test_an_adapter_whose_experts_peft_would_fuse_is_refused(task, tmp_path):
    shape = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    base = save_tiny_model(tmp_path / "base", "qwen3_moe", num_key_value_heads=2, **shape)
    (base / "chat_template.jinja").write_text(TEMPLATE)
    sizes = {"gate_proj": (32, 16), "up_proj": (32, 16), "down_proj": (16, 32)}
    config = LoraConfig(r=2, target_modules=list(sizes), base_model_name_or_path=str(base))
    config.save_pretrained(tmp_path / "old")
    weights = {}
    for layer, expert, name in product(range(2), range(2), sizes):  # as under Transformers 4
        path = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{name}"
        weights[f"{path}.lora_A.weight"] = torch.randn(2, sizes[name][0])
        weights[f"{path}.lora_B.weight"] = torch.randn(sizes[name][1], 2)
    save_file(weights, tmp_path / "old" / "adapter_model.safetensors")
    with pytest.raises(InputError, match="fuses its experts' weights"):
        repair(tmp_path / "old", task, tmp_path / "new")
    load(base, tmp_path / "old").save_pretrained(tmp_path / "fused")
    result = repair(tmp_path / "fused", out=tmp_path / "new", scale=0)
    assert result.after.drift[0].kl.value < 1e-6 < result.before.drift[0].kl.value


@pytest.mark.parametrize(
    ("gained", "lost", "is_clear"), [(5, 4, False), (1, 0, False), (0, 0, False), (20, 4, True)]
)
def test_a_gain_that_may_be_chance_is_not_one_to_keep(gained, lost, is_clear):
    assert (
        is_clear_gain(np.array([1] * gained + [-1] * lost + [0] * (100 - gained - lost)))
        == is_clear
    )
