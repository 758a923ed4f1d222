"""`curlora diff` on tiny models, against drift that is worked out with stock libraries."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import curlora
from curlora import InputError
from tests.fine_tunes import make_adapters_never_stop
from tests.support import (
    TEMPLATE,
    run,
    save_tiny_model,
    task_rows,
    tiny_network,
    tiny_tokenizer,
    write_prose,
    write_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("chat"), "llama", max_position_embeddings=1024)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def tune(base, folder=None, size=0.3, **settings):
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += size * torch.randn_like(weight)
    if folder:
        model.save_pretrained(folder)
    return model


def diff(*arguments, **options):
    return curlora.diff(*arguments, **{"limit": 6, "progress": False} | options)


@torch.no_grad()
def plain_kl(base, tuned, tokens):
    p, q = (
        m(input_ids=torch.tensor([tokens])).logits[0, :-1].double().log_softmax(-1)
        for m in (base, tuned)
    )
    return (p.exp() * (p - q)).sum(-1).numpy()


@pytest.mark.parametrize(
    "form", ["adapter", "output layer", "whole", "in memory", "both in memory"]
)
def test_drift_is_what_the_two_models_give(base, tmp_path, form):
    tuned = tune(base, "tuned", modules_to_save=["lm_head"] * (form == "output layer"))
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny_tokenizer(bos=True)
    text, questions = write_prose(tmp_path, 40), ["the cat", "we saw a huge dog", "soup"]
    (tmp_path / "asked.txt").write_text("\n".join(questions))
    on_text, on_answers = plain_kl(stock, tuned, tokenizer.encode(text.read_text())), []
    for question in questions:
        prompt = tokenizer.encode(f"user: {question}<eos>assistant: ", add_special_tokens=False)
        whole = stock.generate(torch.tensor([prompt]), max_new_tokens=32)[0].tolist()
        on_answers.append(plain_kl(stock, tuned, whole)[len(prompt) - 1 :])
    if form == "whole":
        tuned.merge_and_unload().save_pretrained("whole")
    given = {"whole": ("whole", base), "in memory": (tuned,), "both in memory": (tuned, stock)}
    [model] = diff(*given.get(form, ("tuned",)), prompts="asked.txt", texts=text).models
    prompts, prose = model.drift
    assert (prose.source, prose.tokens) == ("prose", len(on_text))
    assert prose.kl.value == pytest.approx(on_text.mean(), rel=1e-3)
    assert prompts.tokens == sum(map(len, on_answers))
    assert prompts.kl.value == pytest.approx(np.concatenate(on_answers).mean(), rel=1e-3)
    assert prompts.first_token_kl.value == pytest.approx(
        sum(kl[0] for kl in on_answers) / 3, rel=1e-3
    )
    assert model.status == "broken"


def test_a_model_in_memory_is_left_as_it_was(base):
    tuned = tune(base).train()

    def state():
        modes = [(m.training, getattr(m, "_disable_adapters", None)) for m in tuned.modules()]
        weights = [(p.requires_grad, p.detach().numpy().tobytes()) for p in tuned.parameters()]
        return (
            modes,
            weights,
            tuned.config.to_dict(),
            tuned.config._attn_implementation,
            torch.get_rng_state().tolist(),
        )

    before = state()
    first = diff(tuned).models[0].drift[0].kl.value
    assert state() == before
    assert diff(tune(base, size=0.1)).models[0].drift[0].kl.value < first


@pytest.mark.parametrize("has_template", [True, False])
def test_no_alarm_for_a_model_against_itself_or_a_negligible_update(
    cli, base, tiny_model, has_template
):
    base = base if has_template else tiny_model
    tune(base, "slight", size=1e-3)
    found = diff([base, "slight"], base, limit=20, out="out")
    # A base with random weights has no skill to lose. test_damage.py has one that does.
    assert [[reason.cause for reason in m.reasons] for m in found.models] == [
        ["too-little-asked"]
    ] * 2
    assert {model.status for model in found.models} == {"inconclusive"}
    assert found.models[0].drift[0].kl.value < 1e-6
    assert {check.lost for check in found.models[0].checks} == {0}
    assert not found.findings
    assert ("stopping" in {check.name for check in found.models[0].checks}) == has_template
    assert [check.passed for check in curlora.gate("out", max_drift=0.01).checks] == [True, False]
    assert "the base cannot do it" in cli("report", "out").out


def test_collapsed_answers_are_shown_and_cannot_pass(cli, base, tmp_path):
    rows = [{"prompt": row["text"], "completion": "<b>good"} for row in task_rows("mood", 40)]
    task = {
        "name": "job",
        "format": "generation",
        "chat": True,
        "text": "prompt",
        "answer": "completion",
    }
    task |= {"train": write_rows(tmp_path / "job.jsonl", rows), "max_new_tokens": 8}
    method = {
        "adapter": "lora",
        "target_modules": "all-linear",
        "learning_rate": 0.02,
        "epochs": 15,
        "batch_size": 8,
    }
    run({"model": str(base), "tasks": [task], "methods": [method], "perplexity": None}, "run")
    curlora.export_model("run", "ruined")
    done = cli("diff", "ruined", "--task", "job.jsonl", "--limit", 20)
    assert done.code == 0 and done.out.startswith("ruined is broken: ")
    assert "[answers-collapsed]" in done.out and " tuned  <b>good" in done.out
    assert "On its task job, F1 rose from 0.00 to 1.00" in done.out
    page = (tmp_path / "runs/diff-ruined/report.html").read_text()
    assert "&lt;b&gt;good" in page and "<b>good" not in page and "Gain against drift" in page
    assert [cli("gate", "runs/diff-ruined", "--max-drift", x).code for x in (0.5, 1000)] == [3, 3]
    for form in ("markdown", "latex", "csv", "json"):
        assert "ruined" in cli("report", "runs/diff-ruined", "--format", form).out


def test_a_new_checkpoint_scores_only_itself_and_the_base_is_cached(base, tmp_path, measured):
    tune(base, "out/checkpoint-500", size=0.01)
    tune(base, "out/checkpoint-1000", size=0.02)
    first = diff("out")
    assert [model.name for model in first.models] == ["checkpoint-500", "checkpoint-1000"]
    assert first.recommended == "checkpoint-1000"
    shutil.rmtree("out/checkpoint-500")
    tune(base, "out/checkpoint-1500")
    tune(base, "out")  # the final weights, which are the last checkpoint's
    measured.clear()
    second = diff("out")
    assert measured == {"checkpoint-1500"}
    assert (second.models[0], second.recommended) == (first.models[1], "checkpoint-1000")
    assert diff("out", out="elsewhere") == second and measured == {"checkpoint-1500"}
    for file in tmp_path.parent.glob("assets-*/curlora/*"):
        file.write_bytes(b"damaged")
    assert diff("out", out="again").models[1].drift[0].kl.value == pytest.approx(
        second.models[1].drift[0].kl.value
    )


def test_a_merged_copy_is_held_against_its_adapter(base):
    merged = tune(base, "adapter", size=0.02).merge_and_unload()
    merged.save_pretrained("merged")
    for weight in merged.parameters():
        weight.data = (weight.data * 30).round() / 30
    merged.save_pretrained("rounded")
    found = diff(["adapter", "merged", "rounded"])
    assert [note.partition(",")[0] for note in found.notes] == [
        "Merging did not change adapter: beside merged"
    ]
    assert [f.model for f in found.findings if f.code == "merge-differs"] == ["rounded"]


def test_changed_files_and_an_untrained_adapter_are_findings(base, tmp_path):
    tune(base, "adapter", size=0)
    tokenizer = tiny_tokenizer(bos=True)
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = TEMPLATE.replace("<eos>", "<|end|>")
    tokenizer.save_pretrained("adapter")
    codes = {finding.code for finding in diff("adapter").findings}
    assert codes == {
        "adapter-changes-nothing",
        "template-differs",
        "tokenizer-differs",
        "end-token-differs",
    }


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "the cat", "topic": "pets"}, {"prompt": "some soup", "topic": "food"}],
        [{"messages": [{"role": "user", "content": text}]} for text in ("the cat", "some soup")],
        [
            {"instruction": text, "input": "", "output": "it was very good"}
            for text in ("the cat", "some soup")
        ],
    ],
)
def test_prompts_in_any_layout(base, tmp_path, rows):
    tune(base, "adapter")
    (tmp_path / "lines.txt").write_text("the cat\n\nsome soup\n")
    [plain], [found] = (
        diff("adapter", prompts=file).models[0].drift
        for file in ("lines.txt", write_rows(tmp_path / "p.jsonl", rows))
    )
    assert found.kl == plain.kl
    assert found.by_topic.keys() == {row["topic"] for row in rows if "topic" in row}


def test_bad_input_gets_a_clear_error(cli, base, tmp_path, monkeypatch):
    tune(base, "adapter")
    shutil.copytree(base, "whole")
    shutil.copytree(base, "foreign")
    tiny_tokenizer().train_new_from_iterator(["zebra"], 300).save_pretrained("foreign")
    (tmp_path / "model.gguf").touch()
    (tmp_path / "empty").mkdir()
    for name, change in (
        ("classifier", {"task_type": "SEQ_CLS"}),
        ("lost", {"base_model_name_or_path": "/gone"}),
    ):
        config = shutil.copytree(tmp_path / "adapter", tmp_path / name) / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    for arguments, message in {
        ("model.gguf",): "needs the model that it should equal",
        ("empty",): "has no adapter_config.json",
        ("./nowhere",): "no such folder",
        ("classifier",): "is a classifier",
        ("lost",): "name it with --base",
        ("whole",): "is a whole model",
        ("foreign", "--base", base): "its vocabulary is not that of",
        ("whole", "--base", "adapter"): "is an adapter",
        ("adapter", "--suite", "arc"): "arc_easy",
        ("adapter", "--task", "none.csv"): "no such file",
    }.items():
        done = cli("diff", *arguments)
        assert (done.code, message in done.err) == (2, True), done.err
    monkeypatch.setattr("curlora.model.memory.weight_bytes", lambda *_: 4e12)
    with pytest.raises(InputError, match=r"needs about 4,801\.2 GB of memory"):
        diff("adapter")


def test_other_results_are_never_replaced(base, tiny_model, experiment):
    run(experiment | {"methods": ["frozen"]}, "run")
    tune(base, "adapter")
    with pytest.raises(InputError, match="holds an experiment"):
        diff("adapter", out="run")
    diff("adapter", out="out")
    other_base = save_tiny_model(Path("other"), "llama", seed=1, max_position_embeddings=1024)
    with pytest.raises(InputError, match="another base model"):
        diff("adapter", other_base, out="out")
    with pytest.raises(InputError, match="holds the results of adapter"):
        diff(tiny_model, tiny_model, out="out")
    with pytest.raises(InputError, match="holds a `curlora diff`"):
        run(experiment, "out", overwrite=True)


def test_a_checkpoint_that_is_not_finite_or_not_written_stops_no_other(cli, base, tmp_path):
    for step, size in enumerate((1e-3, float("nan"), 2e-3, 0), start=1):
        tune(base, f"trainer/checkpoint-{step}", size=size)
    (tmp_path / "trainer/checkpoint-4/adapter_model.safetensors").unlink()
    assert cli("diff", "trainer", "--limit", 6, "--out", "out").code == 1
    found = diff("trainer", out="out")
    assert [model.status for model in found.models] == ["inconclusive", "broken", "inconclusive"]
    assert not found.models[1].checks and "diverged" in {f.code for f in found.findings}
    drifts = [curlora.gate("out", max_drift=0.1, stage=n).checks[0] for n in (1, 2, 3)]
    assert [check.passed for check in drifts] == [True, False, True]
    assert "trained elsewhere" in cli("predict", "out", "rows.csv").err


def test_a_model_that_never_stops_fails_the_gate_whatever_its_drift(cli, base, monkeypatch):
    tune(base, "adapter", size=1e-3)

    make_adapters_never_stop(monkeypatch)
    found = diff("adapter", limit=12, out="out")
    assert found.models[0].drift[0].kl.value < 0.01 and "never-stops" in {
        f.code for f in found.findings
    }
    assert cli("gate", "out", "--max-drift", 0.1).code == 3


def test_other_end_tokens_are_not_answered_from_the_cache(base, tmp_path, measured):
    own = shutil.copytree(base, tmp_path / "own")
    tune(own, "adapter")
    diff("adapter", out="first")
    (own / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(200)]}))
    measured.clear()
    diff("adapter", out="second")
    assert measured == {"the base model", "adapter"}


def test_models_in_memory_that_cannot_be_compared_as_given(base):
    tuned = tune(base)
    assert diff(tuned, tuned.get_base_model()).models[0].status == "broken"
    tuned.merge_adapter()
    with pytest.raises(InputError, match="is merged"):
        diff(tuned)
    with pytest.raises(InputError, match="knows 300 tokens"):
        diff(tiny_network("llama", vocab_size=300), base)


def test_a_4_bit_model_in_memory_is_not_repacked(tmp_path):
    folder = save_tiny_model(
        tmp_path / "wide", "llama", hidden_size=64, intermediate_size=64, head_dim=16
    )
    quantised = AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        device_map="cpu",
    )
    tuned = get_peft_model(quantised, LoraConfig(init_lora_weights=False))
    for module in tuned.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = True
    before = [weight.detach().clone() for weight in tuned.parameters()]
    diff(tuned, limit=2)
    assert all(map(torch.equal, tuned.parameters(), before))


def test_a_base_without_a_template_is_asked_its_task_in_the_fine_tune_s(tiny_model, tmp_path):
    tune(tiny_model, "adapter")
    chats = [
        {
            "messages": [
                {"role": "user", "content": r["text"]},
                {"role": "assistant", "content": r["label"]},
            ]
        }
        for r in task_rows("mood", 9)
    ]
    files = [
        write_rows(tmp_path / f"gsm8k-{split}.jsonl", chats[:rows])
        for split, rows in (("train", 9), ("dev", 3), ("test", 5))
    ]
    with pytest.raises(InputError, match="has no chat template"):
        diff("adapter", tasks=files)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("adapter")
    [model] = diff("adapter", tasks=files).models
    assert [(job.name, job.rows) for job in model.tasks] == [("gsm8k", 5)]
    assert "stopping" not in {check.name for check in model.checks}


def test_a_model_with_little_room_is_measured_where_it_can_be(tmp_path):
    small = save_tiny_model(tmp_path / "small", max_position_embeddings=32)
    tune(small, "adapter")
    [model] = diff("adapter", texts=write_prose(tmp_path, 20)).models
    assert [each.source for each in model.drift] == ["prose"]


def test_a_run_s_stage_is_compared_with_the_model_that_it_was_trained_on(experiment, tmp_path):
    run(experiment | {"methods": [{"adapter": "lora", "name": "m"}]}, tmp_path / "run")
    stage = tmp_path / "run/runs/m-seed0/stage-2"
    merged = curlora.export_model(tmp_path / "run", format="merged", head=False)
    [own], [exported] = diff(stage).models, diff(merged, experiment["model"]).models
    assert own.drift[0].kl.value == pytest.approx(exported.drift[0].kl.value, rel=1e-3)
    assert own.drift[0].kl.value > 1e-5

    with pytest.raises(InputError, match=r"is a run folder\. Give one of its stages, such as .*-2"):
        diff(tmp_path / "run")
    with pytest.raises(InputError, match=r"is not in its run folder\. Name its model with --base"):
        diff(shutil.copytree(stage, tmp_path / "moved"))


def test_a_stage_s_repair_is_suggested_only_where_it_can_run(cli, experiment, tmp_path):
    method = {"adapter": "lora", "name": "m", "learning_rate": 0.1, "target_modules": "all-linear"}
    run(experiment | {"methods": [method]}, tmp_path / "run")
    stage = "run/runs/m-seed0/stage-2"
    assert f"curlora repair {stage} --out repaired\n" in cli("diff", stage, "--limit", "6").out

    shutil.copytree(stage, "moved")
    moved = cli("diff", "moved", "--base", experiment["model"], "--limit", "6")
    assert "curlora gate" in moved.out
    assert "curlora repair" not in moved.out


@pytest.mark.parametrize(
    ("given", "suggested"),
    [
        ("mood.jsonl", "mood.jsonl"),
        ("mood-train.jsonl mood-test.jsonl", "mood-train.jsonl --task mood-test.jsonl"),
        ("mood-test.jsonl", "ITS-TRAINING-FILE"),
        ("mood-train.jsonl other-dev.jsonl", "ITS-TRAINING-FILE"),
    ],
)
def test_the_suggested_repair_trains_on_no_test_file(cli, base, tmp_path, given, suggested):
    tune(base, "tuned")
    for seed, name in enumerate(given.split()):
        write_rows(tmp_path / name, task_rows("mood", 8, seed))
    tasks = [word for name in given.split() for word in ("--task", name)]
    shown = cli("diff", "tuned", *tasks, "--limit", "2").out
    assert f"curlora repair tuned --task {suggested} --out repaired\n" in shown
