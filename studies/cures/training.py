"""Fine-tune on a task with TRL: plainly, and with each remedy that acts during training."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, OSFConfig, get_peft_model
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from transformers import AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

import curlora
from curlora.model.hardware import has_fast_bfloat16
from studies.cures.audit import chats_to_train_on, load_base
from studies.cures.tasks import BATCH, TASKS, Pair, Task

_RANK = 16
_MLP = ["gate_proj", "up_proj", "down_proj"]
_LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", *_MLP]
_CALIBRATION_CHATS = 128
_OWN_ANSWER_TOKENS = 96
_ANSWERED_AT_ONCE = 64


@dataclass(frozen=True)
class Run:
    """One task and one seed, which every remedy is tried on.

    Args:
        name: The task's name.
        seed: Chooses the training rows, their order and the adapter's first weights.
        data_dir: The folder with the public data sets.
        folder: Where this run's files go.
    """

    name: str
    seed: int
    data_dir: Path
    folder: Path

    @property
    def task(self) -> Task:
        """The task's settings."""
        return TASKS[self.name]

    @property
    def plain(self) -> Path:
        """The folder of the adapter that was trained with no remedy."""
        return self.folder / "plain"

    def file(self, split: str) -> Path:
        """Return the path of the task's "train" or "test" rows, as a user would have them."""
        return self.folder / f"{self.name}-{split}.jsonl"

    def write_files(self) -> None:
        """Write the training and test files. The audit's rows are in neither."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for split, pairs in (
            ("train", self.pairs()),
            ("test", self.task.read(self.data_dir).check),
        ):
            lines = (json.dumps(self.task.row(pair)) + "\n" for pair in pairs)
            self.file(split).write_text("".join(lines), encoding="utf-8")

    def pairs(self) -> list[Pair]:
        """Return the training rows: one epoch's worth, or all if there are fewer."""
        rows = self.task.read(self.data_dir).train
        return Random(self.seed).sample(rows, min(len(rows), self.task.steps * BATCH))

    def general_rows(self, count: int) -> list[dict[str, Any]]:
        """Return Dolly's chats with short answers, under the task's system prompt."""
        chats = [pair for pair in chats_to_train_on(self.data_dir) if len(pair.answer) < 400]
        return [self.task.row(pair) for pair in Random(self.seed).sample(chats, count)]

    def arguments(self, rate: float, steps: int | None = None) -> dict[str, Any]:
        """Return the training arguments that all the trainers share."""
        return {
            "output_dir": str(self.folder / "trainer"),
            "max_steps": steps or self.task.steps,
            "learning_rate": rate,
            "per_device_train_batch_size": BATCH,
            "seed": self.seed,
            "save_strategy": "no",
            "logging_strategy": "no",
            "gradient_checkpointing": False,
            "bf16": has_fast_bfloat16(),
            "use_cpu": True,
            "disable_tqdm": True,
            "report_to": [],
        }


def lora(layers: list[str] = _LINEAR, **settings: Any) -> LoraConfig:
    """Return the settings of the LoRA that is trained."""
    settings = {"r": _RANK, "lora_alpha": 2 * _RANK} | settings
    return LoraConfig(target_modules=layers, task_type="CAUSAL_LM", **settings)


def _trainer(run: Run, model: Any, rate: float, general: Sequence[Any] = ()) -> SFTTrainer:
    """Return a trainer on the task's rows and any `general` ones, with steps added for those."""
    pairs = run.pairs()
    rows = [*map(run.task.row, pairs), *general]
    steps = round(run.task.steps * len(rows) / len(pairs))
    settings = SFTConfig(**run.arguments(rate * run.task.rate, steps))
    return SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows))


def _adapted(run: Run, config: Any, base: Any = None) -> Any:
    set_seed(run.seed)
    return get_peft_model(base or load_base(run.task.model), config)


def trained(trainer: Any) -> Any:
    """Run a trainer, and return its model."""
    trainer.train()
    return trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()


def plain(run: Run, rate: float = 1) -> Any:
    """Train a LoRA on every linear layer, at `rate` times the task's learning rate."""
    return trained(_trainer(run, _adapted(run, lora()), rate))


def protected(run: Run, weight: float) -> Any:
    """Train as `plain` does, with `curlora.protect`."""
    trainer = _trainer(run, _adapted(run, lora()), 1)
    curlora.protect(trainer, weight)
    return trained(trainer)


def mlp_only(run: Run, rate: float) -> Any:
    """Train a LoRA on the MLP layers alone."""
    return trained(_trainer(run, _adapted(run, lora(_MLP)), rate))


def mixed(run: Run, share: float) -> Any:
    """Train with `share` general chats for each of the task's rows."""
    general = run.general_rows(round(share * len(run.pairs())))
    return trained(_trainer(run, _adapted(run, lora()), 1, general))


def mixed_with_own_answers(run: Run, share: float) -> Any:
    """Train as `mixed` does, but on the base model's own greedy answers to the questions."""
    count = round(share * len(run.pairs()))
    base = load_base(run.task.model)
    tokenizer = AutoTokenizer.from_pretrained(run.task.model, padding_side="left")
    questions = [pair.request for pair in chats_to_train_on(run.data_dir)]
    Random(run.seed).shuffle(questions)
    general: list[dict[str, Any]] = []
    while len(general) < count:
        asked = [questions.pop() for _ in range(_ANSWERED_AT_ONCE)]
        batch = tokenizer.apply_chat_template(
            [run.task.chat(question) for question in asked],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        output = base.generate(**batch, max_new_tokens=_OWN_ANSWER_TOKENS, do_sample=False)
        for question, tokens in zip(asked, output[:, batch["input_ids"].shape[1] :], strict=True):
            if tokenizer.eos_token_id in tokens:  # an answer that is cut off would teach it to stop
                answer = str(tokenizer.decode(tokens, skip_special_tokens=True))
                general.append(run.task.row(Pair(question, answer)))
    return trained(_trainer(run, _adapted(run, lora(), base), 1, general[:count]))


def osf(run: Run, rate: float) -> Any:
    """Train with PEFT's OSF, which freezes the larger half of each layer's singular directions."""
    base = load_base(run.task.model).float()  # it trains the weights themselves
    return trained(_trainer(run, _adapted(run, OSFConfig(target_modules=_LINEAR), base), rate))


def corda(run: Run, rate: float) -> Any:
    """Train a LoRA that starts as CorDA's."""
    return trained(_trainer(run, _corda_adapted(run), rate))


def protected_corda(run: Run, rate: float) -> Any:
    """Train as `corda` does, with `curlora.protect`."""
    trainer = _trainer(run, _corda_adapted(run), rate)
    curlora.protect(trainer)
    return trained(trainer)


def _corda_adapted(run: Run) -> Any:
    """Return the base model with CorDA's first LoRA, in the mode that preserves knowledge."""
    base = load_base(run.task.model).float()  # rounding would move the weights that it splits
    tokenizer = AutoTokenizer.from_pretrained(run.task.model)

    @torch.no_grad()
    def read_general_chats() -> None:
        for row in run.general_rows(_CALIBRATION_CHATS):
            chat = row["prompt"] + row["completion"]
            base(**tokenizer.apply_chat_template(chat, return_tensors="pt"), logits_to_keep=1)

    config = lora(init_lora_weights="corda", corda_config=CordaConfig(corda_method="kpm"))
    preprocess_corda(base, config, run_model=read_general_chats)
    return _adapted(run, config, base)


def sdft(run: Run, rate: float) -> Any:
    """Train with TRL's SDFT, whose teacher is the base model with the answer in its context."""
    from trl.experimental.sdft import SDFTConfig, SDFTTrainer

    task = run.task
    rows = [{"prompt": task.chat(p.request), "privileged_context": p.answer} for p in run.pairs()]
    settings = SDFTConfig(
        **run.arguments(rate * task.rate),
        num_generations=1,
        steps_per_generation=4,
        max_completion_length=task.answer_tokens or _OWN_ANSWER_TOKENS,
        teacher_prompt_template="{prompt}\n\nReply exactly like this:\n{privileged_context}",
    )
    set_seed(run.seed)
    base = load_base(task.model)
    return trained(SDFTTrainer(base, settings, Dataset.from_list(rows), peft_config=lora()))
