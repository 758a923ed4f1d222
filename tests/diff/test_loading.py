"""`diff` and `repair` load a model as it was trained, or as the user says, if there is room."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, LoraModel, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import curlora
from curlora import InputError
from curlora.adapter.sampling import prevent_repacking
from curlora.checkpoints import as_trained
from curlora.checkpoints.folders import base_files
from curlora.checkpoints.shared_base import SharedBase
from curlora.checkpoints.trained_on import trained_quantisation
from curlora.config import ModelSettings
from curlora.config.load_options import LoadOptions
from curlora.data.model_files import ModelFiles
from curlora.diff import forecast
from curlora.diff.forecast import Work
from curlora.model import memory
from curlora.model.continuous_batch import ContinuousBatch
from curlora.store.folder import RunFolder
from tests.fine_tunes import UNSEEN, merged, nudged, save_chat_model, write_job
from tests.support import TEMPLATE, run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

LLAMA_8B = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 14336}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_8B |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": False}
QWEN_30B = LLAMA_8B | {"hidden_size": 2048, "num_hidden_layers": 48, "intermediate_size": 6144}
QWEN_30B |= {"moe_intermediate_size": 768, "num_experts": 128, "vocab_size": 151936}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def adapter(base, tmp_path):
    return nudged(base, tmp_path / "adapter", LoraConfig(target_modules="all-linear"), 0.03)


@pytest.fixture
def diff(tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join(UNSEEN))

    def compare(*models, **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        options |= {"prompts": prompts, "limit": 6, "out": tmp_path / "out", "progress": False}
        return curlora.diff(*models, **options)

    return compare


def settings_of(found):
    model = RunFolder(found.folder).require_manifest().model
    return model.dtype, model.settings.get("quantize")


def quantised(base, kind="nf4"):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    prevent_repacking(model)  # which fails on layers as narrow as these
    return model


def stock_first_token_kl(model, base):
    tokenizer, found = AutoTokenizer.from_pretrained(base), []
    for prompt in UNSEEN:
        ids = tokenizer(f"user: {prompt}<eos>assistant: ", add_special_tokens=False).input_ids
        with torch.no_grad():
            after = model(torch.tensor([ids])).logits[0, -1].log_softmax(0)
            with model.disable_adapter():
                before = model(torch.tensor([ids])).logits[0, -1].log_softmax(0)
        found.append((before.exp() * (before - after)).sum().item())
    return sum(found) / len(found)


@pytest.mark.parametrize(("kind", "setting"), [("nf4", "4bit"), ("fp4", "fp4")])
def test_a_qlora_from_trl_is_measured_on_its_quantised_base(base, diff, tmp_path, kind, setting):
    pytest.importorskip("bitsandbytes")
    from trl import SFTConfig, SFTTrainer

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind)
    loading = {"quantization_config": config, "device_map": "cpu"}
    arguments = {"max_steps": 3, "learning_rate": 1e-2, "use_cpu": True, "bf16": False}
    arguments = SFTConfig(tmp_path / "trained", model_init_kwargs=loading, **arguments)
    rows = Dataset.from_json(str(write_job(tmp_path)))
    SFTTrainer(str(base), arguments, train_dataset=rows, peft_config=LoraConfig()).train()
    found = diff(tmp_path / "trained")
    assert settings_of(found) == ("float32", setting)
    stock = PeftModel.from_pretrained(quantised(base, kind), tmp_path / "trained" / "checkpoint-3")
    measured = found.models[0].drift[0].first_token_kl.value
    assert measured == pytest.approx(stock_first_token_kl(stock.eval(), base), rel=0.02)
    assert settings_of(diff(tmp_path / "trained", quantize="none")) == ("float32", None)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("config.json", '{"quantization_config": {"load_in_8bit": true}}', "8bit"),
        ("config.json", '{"model_type": "llama"}', None),
        ("args.json", '{"quant_method": "bnb", "quant_bits": 4}', "4bit"),
        ("args.json", '{"quant_method": null, "bnb_4bit_quant_type": "nf4"}', None),
        ("README.md", "- load_in_4bit: True\r\n- bnb_4bit_quant_type: fp4\r\n", "fp4"),
        ("README.md", "```yaml\nload_in_8bit: false\nload_in_4bit: true\n```", "4bit"),
        ("README.md", "load_in_8bit: false\nload_in_4bit: null", None),
        ("README.md", "To save memory, pass `load_in_4bit=True`.", None),
    ],
)
def test_other_trainers_files_show_a_qlora(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    (tmp_path / "checkpoint-5").mkdir()
    found = trained_quantisation(str(tmp_path / "checkpoint-5"), pytest.fail)
    assert found == (expected and (expected, str(tmp_path / name)))


def test_unreadable_training_arguments_are_named(tmp_path):
    (tmp_path / "training_args.bin").write_text("version https://git-lfs.github.com/spec/v1")
    said = []
    assert trained_quantisation(str(tmp_path), said.append) is None
    assert "training_args.bin: cannot be read" in said[0] and "--quantize" in said[0]


def test_quantisation_is_never_taken_for_a_whole_models_damage(base, adapter, diff, tmp_path):
    pytest.importorskip("bitsandbytes")
    whole = merged(base, adapter, tmp_path / "whole")
    with pytest.raises(InputError, match="rounding would count as its damage"):
        diff(whole, base, quantize="4bit")
    (adapter / "README.md").write_text("load_in_4bit: true")
    assert settings_of(diff([adapter, whole])) == ("float32", None)
    packed = tmp_path / "packed"
    quantised(base).save_pretrained(packed)
    AutoTokenizer.from_pretrained(base).save_pretrained(packed)
    [model] = diff(whole, packed).models
    assert "base-quantised" in [reason.cause for reason in model.reasons]
    assert "model-quantised" in [finding.code for finding in diff(packed, base).findings]
    with pytest.raises(InputError, match=r"is quantised, so the update .* cannot be worked out"):
        curlora.repair(whole, out=tmp_path / "new", base=packed, scale=0.5, progress=False)


def test_a_dora_on_a_quantised_base_is_scaled_and_stays_a_qlora(base, diff, tmp_path):
    pytest.importorskip("bitsandbytes")
    config = LoraConfig(target_modules=["q_proj"], use_dora=True)
    dora = nudged(base, tmp_path / "dora", config)
    result = curlora.repair(dora, out=tmp_path / "new", scale=0, quantize="4bit", progress=False)
    written = load_file(f"{result.out}/adapter_model.safetensors")
    layer = quantised(base).model.layers[0].self_attn.q_proj
    norms = layer(torch.eye(32)).norm(dim=0)
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_magnitude_vector"
    torch.testing.assert_close(written[name], norms, rtol=1e-3, atol=1e-3)
    assert settings_of(diff(result.out)) == ("float32", "4bit")


def test_our_own_rounding_is_not_blamed_on_a_merge(base, adapter, diff, tmp_path):
    whole = merged(base, adapter, tmp_path / "whole")
    rounded = diff([adapter, whole], dtype="bfloat16")
    assert settings_of(rounded) == ("bfloat16", None)
    codes = [finding.code for finding in rounded.findings]
    assert "measured-rounded" in codes and "merge-differs" not in codes
    assert "measured-rounded" not in [finding.code for finding in diff([adapter, whole]).findings]


@pytest.mark.parametrize(("free", "expected"), [(1e9, "float32"), (1e3, "auto")])
def test_a_gpu_loads_a_whole_model_in_its_own_precision_if_that_fits(
    base, adapter, monkeypatch, free, expected
):
    monkeypatch.setattr(as_trained, "choose_dtype", lambda *_: "bfloat16")
    monkeypatch.setattr(memory, "free_bytes", lambda *_: free)
    dtypes = [
        as_trained.as_trained(base_files(str(base)), [str(name)], LoadOptions(), print).settings
        for name in (base, adapter)
    ]
    assert [each.dtype for each in dtypes] == [expected, "auto"]


@pytest.mark.parametrize(("config", "published"), [(LLAMA_8B, 8.03e9), (QWEN_30B, 30.5e9)])
def test_the_weights_are_estimated_from_the_configuration(config, published):
    files = ModelFiles(ModelSettings(name="m"), config)
    assert memory.weight_bytes(files, "bfloat16") == pytest.approx(2 * published, rel=0.03)


@pytest.mark.parametrize(
    ("free", "may_advise", "advice"),
    [
        (24e9, ["dtype"], r"Give --dtype bfloat16 \(20.5 GB\)\.$"),
        (10e9, ["dtype", "quantize"], r"Give --dtype bfloat16 --quantize 4bit \([78].\d GB\)\.$"),
        (10e9, ["dtype"], "Use a machine with more"),
        (24e9, [], "Use a machine with more"),
    ],
)
def test_too_little_memory_names_the_options_that_would_fit(monkeypatch, free, may_advise, advice):
    monkeypatch.setattr(memory, "free_bytes", lambda *_: free)
    files = ModelFiles(ModelSettings(name="m"), LLAMA_8B)
    with pytest.raises(InputError, match=rf"needs about 39.7 GB of memory in float32.*{advice}"):
        memory.require_memory(files, torch.device("cpu"), "float32", may_advise)


def test_a_whole_model_is_not_repaired_on_a_full_disk(base, adapter, tmp_path, monkeypatch):
    whole = merged(base, adapter, tmp_path / "whole")
    size = (whole / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * size))
    with pytest.raises(InputError, match=r"The repair needs about .* an --out on another disk"):
        curlora.repair(whole, write_job(tmp_path), tmp_path / "new", base=base, progress=False)
    assert not [*tmp_path.glob("*new*")]


def test_template_arguments_reach_the_template(base, adapter, cli, tmp_path, monkeypatch):
    copy = shutil.copytree(base, tmp_path / "base")
    (copy / "chat_template.jinja").write_text("{{ effort }} " + TEMPLATE)
    tokenizer, asked = AutoTokenizer.from_pretrained(base), []

    def note(batch, request, add=ContinuousBatch.add):
        asked.extend(map(tokenizer.decode, request.prompts))
        add(batch, request)

    monkeypatch.setattr(ContinuousBatch, "add", note)
    options = ["--base", copy, "--limit", 2, "--out", tmp_path / "out"]
    assert cli("diff", adapter, *options, "--template-arg", "effort=low").code == 0
    assert {prompt[:4] for prompt in asked} == {"low "}


@pytest.mark.parametrize("chat", ["task", "off"])
def test_a_pretrained_model_that_has_a_template_can_be_given_plain_text(base, adapter, diff, chat):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(base),
        AutoModelForCausalLM.from_pretrained(base),
    )
    [stored] = RunFolder(diff(adapter, chat=chat).folder).read().runs
    for prompt, written in zip(UNSEEN, stored.initial.drift["prompts"].answer, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        stock = model.generate(ids, max_new_tokens=32, do_sample=False)[0, ids.shape[1] :]
        assert written == tokenizer.decode(stock, skip_special_tokens=True).strip()


def test_remote_code_is_run_only_if_it_is_trusted(base, adapter, diff, tmp_path):
    copy = shutil.copytree(base, tmp_path / "own")
    (copy / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((copy / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="--trust-remote-code"):
        diff(adapter, copy)
    own, stock = diff(adapter, copy, trust_remote_code=True), diff(adapter)
    assert own.models[0].drift[0].kl.value == pytest.approx(stock.models[0].drift[0].kl.value, 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "bf16"}, "`dtype` is 'bf16'.*bfloat16"),
        ({"device_map": "auto"}, "no effect without a GPU"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set `messages`"),
    ],
)
def test_a_wrong_option_is_refused(adapter, diff, options, message):
    with pytest.raises(InputError, match=message):
        diff(adapter, **options)


def test_the_suggested_repair_loads_the_model_as_the_diff_did(base, cli, tmp_path):
    ruined = nudged(base, tmp_path / "ruined", LoraConfig(target_modules="all-linear"), 0.5)
    options = ["--dtype", "bfloat16", "--template-arg", "effort=2", "--limit", 4]
    printed = " ".join(cli("diff", ruined, *options, "--out", tmp_path / "out").out.split())
    assert "--template-arg effort=2 --dtype bfloat16 --out repaired" in printed


def test_a_model_in_memory_cannot_be_loaded_otherwise(base, adapter, diff):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    with pytest.raises(InputError, match="no effect on a base model in memory"):
        diff(model, dtype="bfloat16")


def test_a_lora_that_is_folded_in_measures_the_same_and_leaves_no_trace(
    base, adapter, diff, tmp_path, monkeypatch
):
    other = nudged(base, tmp_path / "other", LoraConfig(target_modules=["q_proj", "lm_head"]), 0.1)
    monkeypatch.setattr("curlora.checkpoints.folding._SMALLEST_WIDTH", 1)
    merges, merge = [], LoraModel.merge_and_unload
    monkeypatch.setattr(
        LoraModel, "merge_and_unload", lambda *a, **k: merges.append(merge(*a, **k))
    )
    biased = nudged(
        base, tmp_path / "biased", LoraConfig(target_modules=["q_proj"], lora_bias=True)
    )
    folders = [adapter, other, biased]
    for folder, found in zip(folders, diff(folders).models, strict=True):
        stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
        expected = stock_first_token_kl(stock, base)
        assert found.drift[0].first_token_kl.value == pytest.approx(expected, rel=1e-3)
    assert merges


@pytest.mark.parametrize(
    ("work", "said"),
    [(Work(1000), []), (Work(15_000, 100), ["5 min"]), (Work(600_000), ["2 hours"])],
)
def test_the_time_is_worked_out_from_the_size_and_the_speed(monkeypatch, work, said):
    # For 8.03 G weights, these speeds make a token take 10 ms, and a step 1.5 s.
    speeds = {256: 2 * 1.606e12, 1: 1.606e10 / 1.5}
    monkeypatch.setattr(forecast, "_speed", lambda _, rows: speeds[rows])
    base, lines = SharedBase(ModelFiles(ModelSettings(name="m"), LLAMA_8B), "cpu"), []
    forecast.say_how_long(base, work, SimpleNamespace(say=lines.append))
    assert [line.split("about ")[1].split(",")[0] for line in lines] == said


def test_a_download_is_as_large_as_the_files_whatever_they_are_loaded_as():
    config = LLAMA_8B | {"dtype": "bfloat16"}
    files = ModelFiles(ModelSettings(name="m", quantize="4bit"), config)
    assert memory.saved_bytes(files) == pytest.approx(16.06e9, rel=0.01)
    in_fp8 = ModelFiles(files.settings, config | {"quantization_config": {"quant_method": "fp8"}})
    assert memory.saved_bytes(in_fp8) == pytest.approx(9.08e9, rel=0.01)


def test_stages_are_quantised_as_their_run_was_and_whole_models_never(
    experiment, tiny_model, diff, tmp_path
):
    pytest.importorskip("bitsandbytes")
    experiment |= {"tasks": experiment["tasks"][:1], "perplexity": None}
    run(experiment | {"methods": ["full"]}, tmp_path / "full")
    [full] = tmp_path.glob("full/runs/*/stage-1")
    with pytest.raises(InputError, match="is a whole model, and not an adapter"):
        diff(full, quantize="4bit")
    with pytest.raises(InputError, match="would round the weights"):
        curlora.repair(full, out=tmp_path / "new", dtype="bfloat16", progress=False)
    model = {"name": str(tiny_model), "quantize": "4bit"}
    run(experiment | {"methods": ["lora"], "model": model}, tmp_path / "qlora")
    [stage] = tmp_path.glob("qlora/runs/*/stage-1")
    assert settings_of(diff(stage)) == ("float32", "4bit")
    assert settings_of(diff([stage, tiny_model])) == ("float32", None)
    scaled = curlora.repair(stage, out=tmp_path / "new", scale=0.5, progress=False)
    assert settings_of(diff(scaled.out)) == ("float32", "4bit")


def test_a_template_that_cannot_be_used_is_left_out_with_chat_off(base, adapter, diff, tmp_path):
    copy = shutil.copytree(base, tmp_path / "base")
    (copy / "chat_template.jinja").write_text("{{ raise_exception('never') }}")
    with pytest.raises(InputError, match="template"):
        diff(adapter, copy)
    without, plain = diff(adapter, copy, chat="off"), diff(adapter, chat="off")
    assert without.models[0].drift[0].kl.value == plain.models[0].drift[0].kl.value > 0


def test_a_stage_is_repaired_with_its_runs_own_chat_settings(experiment, tmp_path):
    run(experiment | {"methods": ["lora"], "tasks": experiment["tasks"][:1]}, tmp_path / "out")
    [stage] = tmp_path.glob("out/runs/*/stage-1")
    with pytest.raises(InputError, match="--chat off: a run's own settings"):
        curlora.repair(stage, out=tmp_path / "new", chat="off", progress=False)


def test_repair_does_not_advise_a_precision_that_it_would_refuse(
    base, adapter, tmp_path, monkeypatch
):
    whole = merged(base, adapter, tmp_path / "whole")
    monkeypatch.setattr(memory, "free_bytes", lambda *_: 1e9)
    monkeypatch.setattr(memory, "weight_bytes", lambda _, dtype: 9e9 * (dtype == "float32"))
    monkeypatch.setattr(memory, "_SMALLEST_CACHE", 0)
    monkeypatch.setattr(memory, "_OTHER_BYTES", 0)
    options = {"out": tmp_path / "new", "base": base, "scale": 0.5, "progress": False}
    with pytest.raises(InputError, match="Give --dtype bfloat16"):
        curlora.repair(adapter, **options)
    with pytest.raises(InputError, match="Use a machine with more"):
        curlora.repair(whole, **options)


def test_a_quantisation_that_cannot_be_repeated_gets_a_notice(tmp_path):
    (tmp_path / "args.json").write_text('{"quant_method": "hqq", "quant_bits": 4}')
    notices = []
    assert trained_quantisation(str(tmp_path), notices.append) is None
    assert "('hqq', 4 bits)" in notices[0]
