"""Run by test_saving.py as another user's process, which at first cannot import curlora."""

import sys
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file


def load(folder):
    is_classifier = folder.name == "classifier"
    auto_class = (
        peft.AutoPeftModelForSequenceClassification if is_classifier else peft.AutoPeftModel
    )
    return auto_class.from_pretrained(str(folder))


def logits_of_each(folders, tokens):
    models = {folder.name: load(folder) for folder in folders}
    with torch.no_grad():
        return {name: model(input_ids=tokens).logits for name, model in models.items()}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    tokens = load_file(root / "tokens.safetensors")["tokens"]
    torch.manual_seed(987)

    assert "curlora" not in sys.modules
    sys.modules["curlora"] = None  # importing it now fails
    save_file(logits_of_each((root / "lora").iterdir(), tokens), root / "lora.safetensors")

    del sys.modules["curlora"]
    import curlora.adapter  # noqa: F401

    save_file(logits_of_each((root / "curlora").iterdir(), tokens), root / "curlora.safetensors")
