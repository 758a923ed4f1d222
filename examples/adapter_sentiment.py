"""Train a sentiment classifier with CURLoRA and Transformers' Trainer, on a CPU or a GPU.

If it is stopped, run it again with --resume.
"""

import argparse

import peft
import transformers
from datasets import load_dataset

from curlora.adapter import CURLoRAConfig, update_sizes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--data", default="stanfordnlp/sst2", help="a Hub id or a Parquet folder")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--out", default="runs/sentiment-adapter")
parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
options = parser.parse_args()
transformers.set_seed(0)

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
base = transformers.AutoModelForSequenceClassification.from_pretrained(
    options.model, num_labels=2, pad_token_id=tokenizer.pad_token_id, dtype="float32"
)
# The task type makes PEFT train the new head and save it with the adapter.
model = peft.get_peft_model(base, CURLoRAConfig(r=16, task_type="SEQ_CLS"))
model.print_trainable_parameters()

data = load_dataset(options.data).map(
    lambda rows: tokenizer([text.strip() for text in rows["sentence"]]), batched=True
)


def accuracy(evaluation):
    return {"accuracy": (evaluation.predictions.argmax(-1) == evaluation.label_ids).mean()}


trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=16,
        learning_rate=2e-3,
        save_steps=25,
        save_total_limit=1,
    ),
    train_dataset=data["train"],
    eval_dataset=data["validation"],
    processing_class=tokenizer,
    compute_metrics=accuracy,
)
trainer.train(resume_from_checkpoint=options.resume)
trainer.save_model()

print(f"Validation accuracy: {trainer.evaluate()['eval_accuracy']:.3f}")
for size in update_sizes(model):
    print(f"{size.layer}: moved by {size.relative_update:.2%}, bound {size.relative_bound:.2%}")
