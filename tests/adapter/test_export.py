"""The files that `export_lora` writes, and what it refuses."""

import json

import peft
import pytest
from safetensors.torch import load_file

from curlora.adapter import export_lora
from tests.adapter.helpers import adapt, adapted_layers, assert_close, tiny


def test_the_export_holds_a_and_b_as_lora_servers_read_them(tmp_path):
    model = adapt(tiny("gpt2", n_layer=1), task_type="CAUSAL_LM")
    model.merge_adapter()  # which must not matter
    export_lora(model, tmp_path)
    [(name, layer)] = adapted_layers(model).items()
    assert_close(
        load_file(tmp_path / "adapter_model.safetensors"),
        {
            f"base_model.model.{name}.lora_A.weight": layer.curlora_R["default"],
            f"base_model.model.{name}.lora_B.weight": 1.5
            * layer.curlora_C["default"]
            @ layer.curlora_U["default"],
        },
    )
    text = (tmp_path / "adapter_config.json").read_text()
    expected = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["c_attn"]}
    assert {key: json.loads(text)[key] for key in expected} == expected


def test_the_export_does_not_replace_the_adapter_it_came_from(tmp_path):
    model = adapt(tiny())
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds a CURLORA adapter"):
        export_lora(model, tmp_path)


def test_exporting_an_adapter_that_is_not_there(tmp_path):
    with pytest.raises(ValueError, match=r"named 'other'\. Choose one of \['default'\]"):
        export_lora(adapt(tiny()), tmp_path, "other")
    with pytest.raises(ValueError, match="no CURLoRA adapter"):
        export_lora(peft.get_peft_model(tiny(), peft.LoraConfig()), tmp_path)
