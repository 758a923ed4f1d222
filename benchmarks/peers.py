"""The same work, done by this project and as the Transformers and PEFT guides show it."""

import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import peft
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from curlora.adapter.config import default_targets
from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.config import load_experiment
from curlora.config.specs import ADAPTERS
from curlora.data.examples import Split
from curlora.data.inputs import load_inputs
from curlora.data.model_files import find_model
from curlora.experiment.runner.resources import RunResources
from curlora.model.learner import Learner
from curlora.training.step import StepHooks
from curlora.training.trainer import GradientDescent

OPTIONS = {
    "rank": 16,
    "alpha": 1.0,
    "target_modules": None,
    "init": "peft",
    "sampling": "inverted",
    "smoothing": 0.0,
    "replacement": False,
}


def clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def train_ours(model, adapter, data, training, examples):
    """Seconds to train on `examples`, in order, once they are tokenized."""
    training = training.model_copy(update={"epochs": 1, "shuffle": False})
    learner = Learner(model, ADAPTERS[adapter].load()(model, OPTIONS, 0), 0)
    tokenizer = ModelTokenizer(model.tokenizer)
    task = data.task.spec.load()(replace(data, train=Split(examples)), training, tokenizer)
    task.begin_training(learner)
    trainer = GradientDescent(learner, [task], StepHooks())
    started = clock()
    for _ in range(trainer.steps):
        trainer.step()
    trainer.check()
    seconds = clock() - started
    learner.adapter.remove()
    return seconds


@cache
def prepared(experiment, data_dir, model, dtype="float32"):
    """An experiment's model and data on the CPU, and its tasks."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    overrides = {"perplexity": {"source": "wikitext2", "max_tokens": 2048, "window": 1024}}
    overrides["model.dtype"] = dtype
    loaded = load_experiment(experiment, model=model, methods=["curlora"], overrides=overrides)
    resources = RunResources(find_model(loaded.model, Path()), load_inputs(loaded, data_dir), "cpu")
    return resources, resources.tasks(loaded.methods[0])


def time_ours(setting, adapter, name, picked):
    """Seconds to train on some rows of a task, given the arguments of `prepared`."""
    # torch was imported here before curlora, so the peers' threads keep OpenMP's own spinning,
    # which is fastest on free cores. Ours must wait as they do for a user: in another process.
    return _our_process().submit(_train_picked, setting, adapter, name, picked).result()


@cache
def _our_process():
    return ProcessPoolExecutor(1, get_context("spawn"))


def _train_picked(setting, adapter, name, picked):
    resources, tasks = prepared(*setting)
    task = tasks[name]
    examples = [task.data.train.examples[index] for index in picked]
    return train_ours(resources.model, adapter, task.data, task.training, examples)


def lora_classifier(network, tokenizer):
    """PEFT's LoRA on the same layers, with dropout off."""
    network.config.pad_token_id = tokenizer.pad_token_id
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    config = peft.LoraConfig(
        task_type="SEQ_CLS", r=16, lora_alpha=16, target_modules=default_targets(network)
    )
    return peft.get_peft_model(network, config)


class StepTimer(transformers.TrainerCallback):
    """Leaves the Trainer's own start-up out, which a long run would not feel."""

    def on_epoch_begin(self, *_, **__):
        self.started = clock()

    def on_step_end(self, *_, **__):
        self.seconds = clock() - self.started


def train_with_trainer(classifier, tokenizer, rows, batch_size):
    """Seconds for Transformers' Trainer to train on `rows`, in order."""
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            num_train_epochs=1,
            learning_rate=2.5e-4,
            train_sampling_strategy="sequential",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=classifier.device.type == "cpu",
        )
        trainer = transformers.Trainer(
            classifier,
            arguments,
            transformers.DataCollatorWithPadding(tokenizer),
            [{"input_ids": row.tokens, "label": row.label} for row in rows],
            callbacks=[timer],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return timer.seconds


def typical_batches(rows, batch_size, count, *, grouped):
    """The rows of `count` of an epoch's batches, spread evenly from narrowest to widest."""
    random, lengths = torch.Generator().manual_seed(0), [len(row.tokens) for row in rows]
    if grouped:
        order = get_length_grouped_indices(lengths, batch_size, generator=random)
    else:
        order = torch.randperm(len(rows), generator=random).tolist()
    batches = [order[i : i + batch_size] for i in range(0, len(order) - batch_size + 1, batch_size)]
    batches.sort(key=lambda batch: max(lengths[index] for index in batch))
    return [i for k in range(count) for i in batches[(2 * k + 1) * len(batches) // (2 * count)]]


@torch.no_grad()
def score_padded(classifier, tokenizer, rows):
    collate = transformers.DataCollatorWithPadding(tokenizer)
    started = clock()
    for start in range(0, len(rows), 32):
        batch = collate([{"input_ids": row.tokens} for row in rows[start : start + 32]])
        classifier.eval()(**batch.to(classifier.device)).logits.argmax(1).tolist()
    return clock() - started


@torch.no_grad()
def guide_perplexity(network, tokens, window):
    """A model's own loss on each window, which is how the Transformers guide measures it."""
    ids = torch.as_tensor(tokens).long()[None].to(network.device)
    parts = [part for part in ids.split(window, dim=1) if part.shape[1] > 1]
    total = sum(network(part, labels=part).loss * (part.shape[1] - 1) for part in parts)
    return (total / sum(part.shape[1] - 1 for part in parts)).exp().item()
