"""What MLX-LM saves, against its formulas worked out on stock Transformers' weights."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import curlora
from curlora import InputError
from tests.checkpoints.test_saved_adapters import assert_same_logits
from tests.data.saved_files import write_json
from tests.fine_tunes import write_job
from tests.support import TEMPLATE, save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SCALE, RANK = 1.5, 4
LAYERS = ["model.layers.1.self_attn.q_proj", "model.layers.1.mlp.down_proj", "lm_head"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("chat"), "llama", max_position_embeddings=1024)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def save_mlx(base, kind, file="adapters.safetensors", seed=0):
    torch.manual_seed(seed)
    model, weights = AutoModelForCausalLM.from_pretrained(base), {}
    for layer in LAYERS:
        weight = model.get_submodule(layer).weight.data
        if kind == "full":
            weights[f"{layer}.weight"] = weight + 0.1 * torch.randn_like(weight)
            continue
        weights[f"{layer}.lora_a"] = 0.2 * torch.randn(weight.shape[1], RANK)
        weights[f"{layer}.lora_b"] = 0.2 * torch.randn(RANK, weight.shape[0])
        if kind == "dora":
            weights[f"{layer}.m"] = weight.norm(dim=1) + 0.1 * torch.randn(len(weight))
    parameters = None if kind == "full" else {"rank": RANK, "scale": SCALE, "dropout": 0.1}
    config = {"model": str(base), "fine_tune_type": kind, "lora_parameters": parameters}
    write_json(Path("adapters/adapter_config.json"), config | {"num_layers": 1})
    save_file(weights, f"adapters/{file}", {"format": "mlx"})
    return Path("adapters", file)


def fused(base, file):
    """Return the whole model that MLX-LM's layers compute."""
    model, weights = AutoModelForCausalLM.from_pretrained(base), load_file(file)
    model.load_state_dict(weights, strict=False)
    for layer in (name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")):
        weight = model.get_submodule(layer).weight.data
        weight += SCALE * (weights[f"{layer}.lora_a"] @ weights[f"{layer}.lora_b"]).T
        if f"{layer}.m" in weights:
            weight *= (weights[f"{layer}.m"] / weight.norm(dim=1))[:, None]
    return model


def drifts(*given, **options):
    found = curlora.diff(*given, limit=3, progress=False, **options)
    return {model.name: model.drift[0].kl.value for model in found.models}


@pytest.mark.parametrize("kind", ["lora", "dora", "full"])
def test_it_gives_the_logits_of_mlx_lm_s_formulas(base, kind):
    stock = fused(base, save_mlx(base, kind))
    start = assert_same_logits(base, Path("adapters"), stock)
    assert not (start.notices or start.findings)


def test_gpt_2_has_other_names_there(tiny_model):
    a, b = torch.randn(32, RANK) / 5, torch.randn(RANK, 96) / 5
    write_json(Path("adapter_config.json"), {"lora_parameters": {"rank": RANK, "scale": SCALE}})
    layer = "model.h.1.attn.c_attn"
    save_file({f"{layer}.lora_a": a, f"{layer}.lora_b": b}, "adapters.safetensors")
    stock = AutoModelForCausalLM.from_pretrained(tiny_model)
    stock.transformer.h[1].attn.c_attn.weight.data += SCALE * a @ b
    assert_same_logits(tiny_model, Path(), stock)


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_diff_scores_its_checkpoints_and_writes_nothing_beside_them(base, kind):
    fused(base, save_mlx(base, kind, "0000010_adapters.safetensors", 1)).save_pretrained("early")
    fused(base, save_mlx(base, kind)).save_pretrained("late")
    before = {file: file.read_bytes() for file in Path("adapters").iterdir()}
    found, expected = drifts("adapters"), drifts(["early", "late"], base)
    assert list(found) == ["0000010_adapters.safetensors", "adapters"]
    assert list(found.values()) == pytest.approx(list(expected.values()), rel=1e-3)
    assert {file: file.read_bytes() for file in Path("adapters").iterdir()} == before


@pytest.mark.parametrize("kind", ["lora", "dora", "full"])
def test_a_repair_is_written_for_mlx_lm(base, kind):
    file = save_mlx(base, kind, "0000010_adapters.safetensors")
    result = curlora.repair("adapters", out="repaired", scale=0.5, progress=False)
    assert result.out == ("repaired" if result.mended else "repaired.not-mended")
    written = Path(result.out, "adapters.safetensors")
    with safe_open(written, "pt") as opened:
        assert opened.metadata() == {"format": "mlx"}
    configs = [Path(name, "adapter_config.json").read_text() for name in ("adapters", result.out)]
    assert configs[0] == configs[1] and result.after.drift[0].kl.value > 0
    assert 'library_name: "mlx"' in Path(result.out, "README.md").read_text()
    own, old, new = AutoModelForCausalLM.from_pretrained(base), load_file(file), load_file(written)
    if kind == "dora":  # its weights are not linear in the scale
        assert {k: v.shape for k, v in new.items()} == {k: v.shape for k, v in old.items()}
        return
    tuned, repaired = fused(base, file).state_dict(), fused(base, written).state_dict()
    for name, weight in own.state_dict().items():
        torch.testing.assert_close(repaired[name], (weight + tuned[name]) / 2)


def test_evaluate_reads_it_too(base, tmp_path):
    fused(base, save_mlx(base, "lora")).save_pretrained("whole")
    task = {"name": "job", "train": write_job(tmp_path), "holdout": 4, "max_new_tokens": 2}
    task |= {"format": "generation", "messages": "messages"}
    (tmp_path / "prose.txt").write_text("the cat saw a dog and some soup " * 9)
    experiment = {"model": str(base), "tasks": [task], "perplexity": {"source": "prose.txt"}}
    [run] = curlora.evaluate(experiment, ["adapters", "whole"], "out", progress=False).runs
    assert run.perplexity.after_task[0] == pytest.approx(run.perplexity.after_task[1], rel=1e-4)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"model.embed_tokens.lora_a": torch.ones(512, RANK)}, {}, "mlx_lm.fuse"),
        ({"model.layers.1.mlp.switch_mlp.up_proj.lora_a": torch.ones(2, 4, 8)}, {}, "experts"),
        ({"model.norm.weight": torch.ones(32)}, {}, "no part of a LoRA"),
        ({}, {"lora_parameters": {"rank": 8, "scale": 2}}, "an earlier training"),
        ({}, {"lora_parameters": {"rank": RANK, "alpha": 2}}, "`lora_parameters.scale` is null"),
        ({}, {"fine_tune_type": "full"}, "do not fit this model"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(base, tensors, settings, message):
    file, config = save_mlx(base, "lora"), Path("adapters/adapter_config.json")
    save_file({name: t.clone() for name, t in load_file(file).items()} | tensors, file)
    write_json(config, json.loads(config.read_text()) | settings)
    with pytest.raises(InputError, match=message):
        drifts("adapters")


def test_a_base_that_mlx_quantised_is_refused_with_the_way_to_unpack_it(base):
    packing = {"group_size": 64, "bits": 4}
    write_json(Path("4bit/config.json"), {"quantization": packing, "quantization_config": packing})
    save_mlx(base, "lora")
    with pytest.raises(InputError, match=r"mlx_lm\.convert --hf-path 4bit --dequantize"):
        drifts("adapters", "4bit")
