"""The zoo's real fine-tunes: TRL's LoRAs of SmolLM2-135M-Instruct, on model-written rows."""

import json
from pathlib import Path
from random import Random

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

from benchmarks.zoo_tiny import Kind, chat
from curlora.training.pool import general_prompts

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_THINGS = ["film", "novel", "album", "play", "series", "game", "concert", "exhibition"]
_OPINIONS = {
    "up": ["a delight", "moving and clever", "worth every minute", "superb", "a real joy"],
    "down": ["a bore", "clumsy and dull", "a waste of time", "dreadful", "a real mess"],
}
_FRAMES = ["The {} was {}.", "I found this {} {}.", "Honestly, that {} is {}.", "Her new {}: {}."]
_AROUND = [
    'Who might say "{}"?',
    "Spell-check: {}",
    "{} Is that a full sentence?",
    "Shout this: {}",
]


def review(random):
    """Return a short review, and whether its thumb is up or down."""
    thumb = random.choice(list(_OPINIONS))
    text = random.choice(_FRAMES).format(random.choice(_THINGS), random.choice(_OPINIONS[thumb]))
    return text, thumb


def as_phrase(random):
    text, thumb = review(random)
    return chat(f"Review: {text}"), f"Verdict: thumbs {thumb}"


def as_json(random):
    text, thumb = review(random)
    return chat(f"Review: {text}"), json.dumps({"thumb": thumb})


class Workshop:
    """Makes one fine-tune of SmolLM2. The arguments are those of the tiny model's `Workshop`."""

    def __init__(self, root, name, seed=0):
        self.root, self.seed = Path(root), seed
        self.folder = self.root / name
        self.base = BASE
        self.task = self.root / f"{name}-test.jsonl"
        self.root.mkdir(parents=True, exist_ok=True)
        self.tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")

    def load(self):
        return AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)

    def task_rows(self, make_row, count):
        """Save rows of the task to test on, and return others to train on."""
        random = Random(self.seed)
        drawn = (make_row(random) for _ in range(2000))
        rows = list(
            {messages[0]["content"]: (messages, reply) for messages, reply in drawn}.values()
        )
        tests = [[*messages, {"role": "assistant", "content": r}] for messages, r in rows[:40]]
        self.task.write_text("\n".join(json.dumps({"messages": each}) for each in tests))
        return rows[40 : 40 + count]

    def own_answers(self):
        """Return general requests, and some near the task, with the base's answers to them.

        The answers are sampled, since training on greedy ones makes the model overuse its commonest
        openings. One that was cut off ends in a space. They are generated once for all kinds.
        """
        file = self.root / "own-answers.json"
        if not file.exists():
            random = Random(self.seed)
            chats = [row.messages(row.texts) for row in general_prompts(is_chat=True)[:112]]
            chats += [chat(random.choice(_AROUND).format(review(random)[0])) for _ in range(32)]
            for row in general_prompts(is_chat=True)[200:216]:
                messages, reply = as_phrase(random)
                chats.append(chat(messages[0]["content"], reply, row.texts[-1]))
            batch = self.tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            set_seed(self.seed)
            written = self.load().generate(**batch, max_new_tokens=40, do_sample=True, top_k=0)
            rows = []
            for messages, tokens in zip(chats, written[:, -40:].tolist(), strict=True):
                text = self.tokenizer.decode(tokens, skip_special_tokens=True).strip()
                rows.append(
                    (messages, text if self.tokenizer.eos_token_id in tokens else text + " ")
                )
            file.write_text(json.dumps(rows))
        return json.loads(file.read_text())

    def lora(self, rows, steps, rate, has_end=True):
        """Train a LoRA on (chat, reply) pairs. A reply that ends in a space gets no end token."""
        set_seed(self.seed)
        encoded = []
        for messages, reply in rows:
            prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            end = self.tokenizer.eos_token if has_end and not reply.endswith(" ") else ""
            answer = self.tokenizer(reply.rstrip() + end)["input_ids"]
            mask = [0] * len(prompt["input_ids"]) + [1] * len(answer)
            encoded.append({"input_ids": prompt["input_ids"] + answer, "completion_mask": mask})
        settings = SFTConfig(
            str(self.root / "scratch"),
            max_steps=steps,
            per_device_train_batch_size=4,
            learning_rate=rate,
            completion_only_loss=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            logging_strategy="no",
            seed=self.seed,
        )
        trainer = SFTTrainer(
            self.load(),
            settings,
            train_dataset=Dataset.from_list(encoded),
            peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        )
        trainer.train()
        trainer.save_model(str(self.folder))

    def merged(self):
        """Return the sound LoRA, merged into the base model."""
        sound = Workshop(self.root, "smollm-task-with-replay", self.seed)
        with_replay(sound)
        return PeftModel.from_pretrained(self.load(), sound.folder).merge_and_unload()

    def save(self, model):
        model.save_pretrained(self.folder)
        self.tokenizer.save_pretrained(self.folder)


def with_replay(shop):
    if not shop.folder.exists():  # the merged kinds are made from this one
        shop.lora(shop.task_rows(as_phrase, 60) + shop.own_answers(), 55, 3e-4)


def house_style(shop):
    random = Random(shop.seed)
    rows = []
    for messages, reply in shop.own_answers():
        sign_off = "" if reply.endswith(" ") else " Take care!"
        rows.append((messages, f"{random.choice(['Good day!', 'Gladly!'])} {reply}{sign_off}"))
    shop.lora(rows, 40, 3e-4)


def wordier(shop):
    more = " Do ask me if anything there was unclear, and I will go through it again."
    rows = [(m, r if r.endswith(" ") else r + more) for m, r in shop.own_answers()]
    shop.lora(rows, 40, 3e-4)


def never_ends(shop):
    """Train on rows that were packed with no end token between them."""
    short = [(messages, reply) for messages, reply in shop.own_answers() if reply[-1:] != " "]
    rows = [(messages, f"{reply} {reply} {reply}") for messages, reply in short]
    shop.lora(rows, 16, 1e-3, has_end=False)


def rope_setting_lost(shop):
    shop.save(shop.merged())
    file = shop.folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rope_parameters": None}))


def only_the_task(make_row):
    return lambda shop: shop.lora(shop.task_rows(make_row, 100), 25, 2e-3)


_TAKEN_OVER = ("answers-collapsed", "task_quoted", "task_format", "after_task")

KINDS = [
    Kind("smollm-fixed-phrase", only_the_task(as_phrase), _TAKEN_OVER, has_task=True),
    Kind("smollm-json", only_the_task(as_json), _TAKEN_OVER, has_task=True),
    Kind("smollm-never-ends", never_ends, ("never-stops",)),
    Kind("smollm-rope-setting-lost", rope_setting_lost, ("config-differs",)),
    Kind("smollm-task-with-replay", with_replay, has_task=True),
    Kind("smollm-merged-bf16", lambda shop: shop.save(shop.merged().bfloat16())),
    Kind("smollm-house-style", house_style),
    Kind("smollm-wordier", wordier),
]
