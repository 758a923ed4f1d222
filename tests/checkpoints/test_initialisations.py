"""A LoRA whose initialisation changes the base model is never taken for a plain one."""

import peft
import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from transformers import AutoModelForCausalLM

import curlora
from curlora import InputError
from curlora.checkpoints.saved_adapter import changes_base
from tests.checkpoints.test_saved_adapters import assert_same_logits
from tests.support import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")

FROM_DATA = ("corda", "astra", "lora_ga")
FROM_WEIGHTS = (True, False, "gaussian", "orthogonal", "mica", "nora", "pissa_niter_2", "OLoRA")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama")


def adapted(network, start):
    """Return the network with a LoRA that starts as `start` says, prepared as PEFT asks."""
    if start in ("astra", "nora") and not hasattr(peft.tuners.lora.LoraLayer, f"{start}_init"):
        pytest.skip(f"this PEFT has no {start}")
    torch.manual_seed(0)
    tokens = torch.randint(500, (8, 32))
    settings = {"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}
    if start == "kasa":
        config = LoraConfig(**settings, kasa_config=peft.KasaConfig())
    elif start == "corda":
        config = LoraConfig(**settings, init_lora_weights=start, corda_config=CordaConfig())
        preprocess_corda(network, config, lambda: [network(row[None]) for row in tokens])
    elif start == "astra":
        from peft.tuners.lora.astra import preprocess_astra
        from peft.tuners.lora.config import AstraConfig

        config = LoraConfig(**settings, init_lora_weights=start, astra_config=AstraConfig())
        preprocess_astra(network, config, lambda: [network(row[None]) for row in tokens])
    elif start == "lora_ga":
        config = LoraConfig(**settings, init_lora_weights=start, lora_ga_config=peft.LoraGAConfig())
        peft.preprocess_loraga(
            network, config, lambda: network(tokens, labels=tokens).loss.backward()
        )
    else:
        config = LoraConfig(**settings, init_lora_weights=start)
    return get_peft_model(network, config).eval()


@pytest.mark.parametrize("start", [*FROM_DATA, *FROM_WEIGHTS, "kasa"])
def test_the_settings_say_whether_the_base_was_changed(llama, start):
    network = AutoModelForCausalLM.from_pretrained(llama)
    layer = network.model.layers[0].self_attn.q_proj
    before = layer.weight.clone()
    model = adapted(network, start)
    assert changes_base(vars(model.peft_config["default"])) != torch.equal(layer.weight, before)


def test_an_unknown_initialisation_counts_as_changing_the_base():
    assert changes_base({"init_lora_weights": "next year's"})


@pytest.mark.parametrize("start", FROM_DATA)
def test_one_that_started_from_data_is_refused_until_it_is_converted(llama, tmp_path, start):
    model = adapted(AutoModelForCausalLM.from_pretrained(llama), start)
    config = model.peft_config["default"]
    config.init_lora_weights = True  # PEFT's conversion needs the first weights saved like this
    model.save_pretrained(tmp_path / "initial")
    config.init_lora_weights = start
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)

    model.save_pretrained(tmp_path / "as-trained")
    with pytest.raises(InputError, match=f'adapter_config.json: .*"{start}".*weight_conversion'):
        curlora.diff(tmp_path / "as-trained", out=tmp_path / "out")

    model.save_pretrained(
        tmp_path / "converted", path_initial_model_for_weight_conversion=str(tmp_path / "initial")
    )
    assert_same_logits(llama, tmp_path / "converted", model.eval())
