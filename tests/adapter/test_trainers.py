import peft
import pytest
import torch
import transformers
from datasets import Dataset

from curlora.adapter import CURLoRAConfig
from tests.adapter.helpers import (
    TOKENS,
    VOCABULARY,
    assert_close,
    logits,
    run,
    tiny,
    tiny_tokenizer,
)

SETTINGS = {
    "max_steps": 6,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.03,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
}


def test_trainer_resumes_to_the_same_adapter_and_head(tmp_path):
    tokens = torch.randint(3, VOCABULARY, (8, 6), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": number % 2} for number, row in enumerate(tokens)]

    def train(folder, checkpoint=None):
        base = tiny("bert", model_class=transformers.AutoModelForSequenceClassification)
        model = peft.get_peft_model(base, CURLoRAConfig(r=4, task_type="SEQ_CLS"))
        arguments = transformers.TrainingArguments(folder, save_steps=3, **SETTINGS)
        transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        return peft.get_peft_model_state_dict(model)

    straight = train(tmp_path / "straight")
    resumed = train(tmp_path / "resumed", str(tmp_path / "straight" / "checkpoint-3"))
    assert not (tmp_path / "resumed" / "checkpoint-3").exists()
    assert all(tensor.any() for tensor in straight.values())
    assert "base_model.model.classifier.weight" in straight
    assert_close(resumed, straight)


def test_sft_trainer_takes_the_config_and_saves_what_it_learned(tmp_path):
    trl = pytest.importorskip("trl")
    texts = [" ".join(f"w{n}" for n in row) + " w2" for row in TOKENS.tolist()]
    trainer = trl.SFTTrainer(
        tiny(),
        trl.SFTConfig(tmp_path, save_strategy="no", **SETTINGS),
        train_dataset=Dataset.from_dict({"text": texts}),
        processing_class=tiny_tokenizer(),
        peft_config=CURLoRAConfig(r=8, task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model(tmp_path)

    loaded = peft.PeftModel.from_pretrained(tiny(), tmp_path)
    assert run(loaded, labels=TOKENS).loss < run(tiny(), labels=TOKENS).loss - 0.2
    assert_close(logits(loaded), logits(trainer.model.eval()))
