"""A tiny chat model and fine-tunes of it, made and judged by stock PEFT and Transformers."""

import random

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import FILLER, TEMPLATE, save_tiny_model, task_rows, write_rows

UNSEEN = [
    "What is love?",
    "Name a colour.",
    "hello there",
    "Fix my bike!",
    "2 + 2?",
    "Wer bist du?",
]


def chats(count, seed=0):
    return [(row["text"], f"{{{row['label']}") for row in task_rows("mood", count, seed)]


def fit(model, tokenizer, pairs, steps, rate):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    for step in range(steps):
        some = pairs[step * 16 % len(pairs) :][:16]
        asked = [
            tokenizer(f"user: {p}<eos>assistant: ", add_special_tokens=False).input_ids
            for p, _ in some
        ]
        said = [tokenizer(f"{a}<eos>", add_special_tokens=False).input_ids for _, a in some]
        rows = [(p + a, [-100] * len(p) + a) for p, a in zip(asked, said, strict=True)]
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[n]) for row in rows], True, fill)
            for n, fill in ((0, 0), (1, -100))
        )
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def answers(model, base, prompts):
    tokenizer, found = AutoTokenizer.from_pretrained(base), []
    for prompt in prompts:
        ids = tokenizer(f"user: {prompt}<eos>assistant: ", add_special_tokens=False).input_ids
        written = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=8, do_sample=False)
        found.append(tokenizer.decode(written[0, len(ids) :], skip_special_tokens=True))
    return found


def load(base, folder):
    if (folder / "adapter_config.json").exists():
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder).eval()
    return AutoModelForCausalLM.from_pretrained(folder)


def merged(base, adapter, folder):
    load(base, adapter).merge_and_unload().save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


def nudged(base, folder, config, size=0.1):
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += size * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def save_chat_model(folder):
    """A chat model that answers everything in a few filler words."""
    save_tiny_model(folder, "llama", max_position_embeddings=1024)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    draw, letters = random.Random(0), "etaoin shrdlu WH?.1 "
    prompts = ("".join(draw.choices(letters, k=draw.randint(3, 40))) for _ in range(640))
    pairs = [(prompt, " ".join(FILLER[draw.randrange(2) :][:4])) for prompt in prompts]
    model = AutoModelForCausalLM.from_pretrained(folder)
    fit(model, AutoTokenizer.from_pretrained(folder), pairs, 40, 3e-3).save_pretrained(folder)
    return folder


def write_job(folder):
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in chats(240))
    rows = [{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns]
    return write_rows(folder / "mood.jsonl", rows)


def save_ruined_lora(base, folder):
    """A LoRA that answers every prompt as it does the job's."""
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    fit(model, AutoTokenizer.from_pretrained(base), chats(240), 90, 1e-2).save_pretrained(folder)
    return folder


def assert_is_mended(model, base):
    assert not any(answer.startswith("{") for answer in answers(model, base, UNSEEN))
    prompts, right = zip(*chats(20, seed=1), strict=True)
    assert sum(map(str.__eq__, answers(model, base, prompts), right)) >= 19


def make_adapters_never_stop(monkeypatch):
    """Script every reply: five tokens from a base model, and all that it may from an adapter."""

    def write(batch):
        request = batch._requests.pop()
        is_tuned = any("lora" in name for name, _ in batch._model.network.named_modules())
        length = request.max_new_tokens if is_tuned else 5
        request.outputs = [[*range(300 + n, 300 + n + length)] for n in range(len(request.prompts))]
        return request

    monkeypatch.setattr("curlora.model.continuous_batch.ContinuousBatch.finish_one", write)
