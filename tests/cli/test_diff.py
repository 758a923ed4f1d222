"""`curlora diff` on tiny models, against drift that is worked out with stock libraries."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import curlora
from curlora import InputError
from curlora.evaluation.evaluator import Evaluator
from tests.support import run, save_tiny_model, task_rows, tiny_tokenizer, write_prose, write_rows

pytestmark = pytest.mark.filterwarnings("ignore")

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("chat"), "llama", max_position_embeddings=1024)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def measured(monkeypatch):
    """The titles of the models that anything is measured on, from now on."""
    titles, original = set(), Evaluator.run

    def noted(self, learner, item):
        titles.add(learner.title)
        return original(self, learner, item)

    monkeypatch.setattr(Evaluator, "run", noted)
    return titles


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
    assert [model.status for model in found.models] == ["intact", "intact"]
    assert found.models[0].drift[0].kl.value < 1e-6
    assert {check.lost for check in found.models[0].checks} == {0}
    assert not found.findings
    assert ("stopping" in {check.name for check in found.models[0].checks}) == has_template
    assert cli("gate", "out", "--max-drift", 0.01).code == 0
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
    assert cli("gate", "runs/diff-ruined", "--max-drift", 1000).code == 3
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
        ("model.gguf",): "GGUF is not read",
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
    monkeypatch.setattr("curlora.runner.diffing.parameter_count", lambda _: 10**13)
    with pytest.raises(InputError, match="needs about 40,000 GB of memory"):
        diff("adapter")


def test_other_results_are_never_replaced(base, tiny_model, experiment):
    run(experiment | {"methods": ["frozen"]}, "run")
    tune(base, "adapter")
    with pytest.raises(InputError, match="holds an experiment"):
        diff("adapter", out="run")
    diff("adapter", out="out")
    with pytest.raises(InputError, match="another base model"):
        diff(tiny_model, tiny_model, out="out")
    with pytest.raises(InputError, match="holds a `curlora diff`"):
        run(experiment, "out", overwrite=True)
