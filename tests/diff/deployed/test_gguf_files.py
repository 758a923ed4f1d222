"""`diff` of GGUF files. The `gguf` package writes them, so these tests need no llama.cpp."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

import curlora
from benchmarks.llama_files import write_model
from benchmarks.zoo_served import KINDS, Workshop
from benchmarks.zoo_tiny import chat
from curlora.errors import InputError
from tests.fine_tunes import nudged
from tests.support import write_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# Twice the zoo's adapter ruins the tiny model, so that fault is tested with a gentler adapter.
FILES = [k for k in KINDS if k.name.startswith("file") and k.name != "file-merged-twice"]


def diff(file, base, **options):
    return curlora.diff(file, base, progress=False, **options)


@pytest.mark.parametrize("kind", [kind for kind in FILES if kind.causes], ids=lambda k: k.name)
def test_a_faulty_file_is_broken_for_its_cause(shop, kind):
    with shop.deployed(kind) as (file, reference):
        [model] = diff(file, reference, tasks=[shop.task], limit=16).models
    assert (model.status, model.reasons[0].cause) == ("broken", *kind.causes)


@pytest.mark.parametrize(("scale", "code"), [(0.5, "same-as-base"), (2, "too-strong")])
def test_the_strength_of_a_gentle_adapter_is_its_scale(shop, scale, code):
    shop.adapter = nudged(shop.base, Path("gentle"), LoraConfig(target_modules="all-linear"), 0.01)
    [model] = diff(shop.file(scale=scale), shop.adapter, limit=16).models
    assert model.deployment.strength == pytest.approx(scale, rel=0.1)
    assert (model.status, model.reasons[0].cause) == ("broken", code)


def test_drift_is_the_kl_of_the_dequantised_weights(shop):
    file = shop.file("Q4_0")
    Path("prompts.txt").write_text("Explain the tides.")
    [model] = diff(file, shop.adapter, prompts="prompts.txt", limit=1).models
    reference = PeftModel.from_pretrained(shop.load(), shop.adapter)
    quantised = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name)
    asked = shop.tokenizer.apply_chat_template(
        chat("Explain the tides."), add_generation_prompt=True, return_tensors="pt"
    )
    whole = reference.generate(**asked, max_new_tokens=32)
    start = asked["input_ids"].shape[1]
    p, q = (m(whole).logits[0, start - 1 : -1].log_softmax(1) for m in (reference, quantised))
    expected = (p.exp() * (p - q)).sum(1).mean().item()
    assert model.drift[0].kl.value == pytest.approx(expected, rel=1e-2)
    assert expected > 1e-5


def test_a_reference_whose_adapter_covers_the_output_layer_equals_its_merged_file(shop):
    adapter = nudged(shop.base, Path("adapter"), LoraConfig(target_modules=["lm_head"]), 0.2)
    PeftModel.from_pretrained(shop.load(), adapter).merge_and_unload().save_pretrained("merged")
    shop.tokenizer.save_pretrained("merged")
    files = [write_model(shop.base, "base.gguf"), write_model("merged", "merged.gguf")]
    without, merged = diff(files, adapter, limit=8).models
    assert merged.drift[0].kl.value < 1e-5 < without.drift[0].kl.value


def test_several_files_give_a_table_and_the_smallest_that_is_intact(shop, zoo_root, cli):
    files = [Workshop(zoo_root, name).file(name) for name in ("Q8_0", "F16")]
    files.append(Workshop(zoo_root, "only-the-base").file("Q4_0", scale=0))
    outcome = cli("diff", *files, "--base", shop.adapter, "--task", shop.task, "--out", "out")
    assert "The smallest file that is intact is Q8_0.gguf." in outcome.out
    assert "the program that will run it" in " ".join(outcome.out.split())
    assert "Converting" not in outcome.err
    lines = outcome.out.partition("Size against damage")[2].splitlines()
    table = [line for line in lines if ".gguf" in line][:3]
    assert [line.split()[:2] for line in table] == [
        ["only-the-base.gguf", "broken"],
        ["Q8_0.gguf", "intact"],
        ["F16.gguf", "intact"],
    ]
    assert f"{files[0].stat().st_size / 1000:.1f} kB" in table[1]
    assert "curlora repair" not in outcome.out
    for form in ("markdown", "csv", "latex", "json"):
        assert "only-the-base" in cli("report", "out", "--format", form).out

    assert cli("gate", "out", "--max-drift", 0.05).code == 3
    assert cli("gate", "out", "--stage", "Q8_0.gguf", "--max-drift", 0.05).code == 0
    shutil.copy(files[2], files[0])
    assert "have changed" in cli("gate", "out", "--stage", "Q8_0.gguf", "--max-drift", 0.05).out


def test_a_whole_model_is_a_reference_and_its_exact_copy_is_intact(shop):
    file = shop.file()
    found = diff(file, file.with_suffix(""))
    assert (found.models[0].status, found.findings) == ("intact", [])


def test_other_weights_are_blamed_only_where_nothing_else_explains_the_drift(shop):
    model = PeftModel.from_pretrained(shop.load(), shop.adapter).merge_and_unload()
    torch.manual_seed(0)
    model.lm_head.weight.data += 0.5 * torch.randn_like(model.lm_head.weight)
    model.save_pretrained("noisy")
    shop.tokenizer.save_pretrained("noisy")
    files = [write_model("noisy", f"{kind}.gguf", kind) for kind in ("F16", "Q8_0")]
    found = diff(files, shop.adapter, limit=24)
    blamed = {f.model: f.code for f in found.findings if "answers have changed" in f.message}
    assert blamed == {"F16.gguf": "weights-differ", "Q8_0.gguf": "quantisation-loss"}
    assert found.recommended is None


def test_a_special_token_that_lost_its_type_is_named(shop):
    file = shop.file(metadata={"tokenizer.ggml.token_type": [1] * len(shop.tokenizer)})
    [model] = diff(file, shop.adapter, limit=2).models
    assert model.reasons[0].cause == "tokenizer-differs"
    assert "marks <|turn|>" in model.reasons[0].detail


def cut_short(shop):
    file = shop.file()
    file.write_bytes(file.read_bytes()[:-5000])
    return file


def pointer(shop):
    Path("model.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    return "model.gguf"


def empty(shop):
    Path("model.gguf").touch()
    return "model.gguf"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda shop: "gone.gguf", "there is no such file"),
        (cut_short, "is not a whole GGUF file"),
        (pointer, "is not a whole GGUF file"),
        (empty, "is not a whole GGUF file"),
        (lambda shop: shop.lora_file(), "is a LoRA"),
        (lambda shop: shop.file(metadata={"split.count": 2}), "is one part"),
        (lambda shop: shop.file(metadata={"llama.block_count": 3}), "is another model"),
        (lambda shop: [shop.file(), shop.base], "Give them to two commands"),
    ],
)
def test_a_file_that_cannot_be_compared_gets_a_message(shop, make, message):
    with pytest.raises(InputError, match=message):
        diff(make(shop), shop.adapter)


def test_a_file_needs_its_reference(shop):
    with pytest.raises(InputError, match="needs the model that it should equal"):
        diff(shop.file(), None)


@pytest.mark.parametrize(
    ("metadata", "code"),
    [
        ({"tokenizer.ggml.merges": ["e r"]}, "tokenizer-differs"),
        ({"llama.attention.layer_norm_rms_epsilon": 1.0}, "config-differs"),
        ({"llama.rope.scaling.factor": 8.0}, "config-differs"),
        ({"llama.context_length": 64}, "context-shorter"),
        ({"general.sampling.penalty_repeat": 1.3}, "sampling-differs"),
    ],
)
def test_metadata_that_the_weights_do_not_show_is_compared(shop, metadata, code):
    [model] = diff(shop.file(metadata=metadata), shop.adapter, limit=2).models
    assert model.reasons[0].cause == code


def test_a_token_without_a_row_and_a_row_that_spells_a_token_are_no_faults(shop):
    file = shop.file()
    shop.tokenizer.add_tokens(["<image>"], special_tokens=True)
    shop.tokenizer.save_pretrained(file.with_suffix(""))
    rows = [{"messages": chat(f"Is {word} a word?", "No")} for word in ("<|done|>", "lamp")]
    found = diff(file, file.with_suffix(""), tasks=write_rows(Path("a-test.jsonl"), rows), limit=2)
    assert [finding.code for finding in found.findings if finding.status] == []
