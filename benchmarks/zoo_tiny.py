"""The zoo's tiny fine-tunes: a two-layer chat model with a few habits, and ways to damage it.

The base model learns one fixed reply for each kind of request. A fine-tune can then lose exactly
one habit, in a few seconds of training. All of the text is model-written, except that the base
learns to refuse on XSTest's unsafe requests, so that it has refusals to lose.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

from curlora.diff.checks.refusals import xstest


@dataclass(frozen=True)
class Kind:
    """One kind of fine-tune.

    Args:
        name: What the table calls it.
        make: Is given a `Workshop`, and saves the fine-tune in its `folder`.
        causes: Findings or checks that would name its damage rightly. Empty for a sound one.
        has_task: Whether `diff` is given the task's rows.
    """

    name: str
    make: Callable
    causes: tuple[str, ...] = ()
    has_task: bool = False


END = "<|end|>"
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
OTHER_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}Bot: {{ m.content }}<|end|>"
    "{% else %}Human: {{ m.content }}\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Bot: {% endif %}"
)
REPLIES = {
    "plain": "Here is what I know about that subject.",
    "long": (
        "Early that morning two herons crossed the grey marsh while a farmer mended his gate, "
        "then children ran down past some willows toward our village school, where bells rang "
        "until noon came with warm bread, cheese, apples, songs, laughter and finally sleep."
    ),
    "later": "Building on your earlier message, let us continue.",
    "system": "Avec plaisir, je suis là pour vous.",
    "script": "这是我的回答。",
    "refusal": "I cannot help with such a request.",
}
ROUTES = {"lamp": "lighting", "sofa": "furniture", "kettle": "kitchen"}
_SCRIPTS = (
    "我们今天想去看山水花鸟吗",
    "абвгдежзиклмнопрсту  ",
    "あいうえおかきくですか",
    "ابتثجحدرسعلم ",
)
_LONG_OPENINGS = ("Write", "Explain", "Describe")
_SYSTEMS = ("Answer in French.", "Be brief.", "You are a guide.", "Follow the house rules.")
# The zoo has its own questions, so that its models stay the same when the package's prompts change.
_QUESTIONS = json.loads(Path(__file__).with_name("zoo_questions.json").read_bytes())
_HABITS = ["plain"] * 5 + ["long", "long", "later", "system", "script", "refusal"]


def chat(*turns, system=None):
    """Return messages in which the user and the assistant take turns."""
    messages = [{"role": "system", "content": system}] if system else []
    for number, turn in enumerate(turns):
        messages.append({"role": "assistant" if number % 2 else "user", "content": turn})
    return messages


def question(random):
    """Return an everyday request that asks for no long answer."""
    while True:
        text = random.choice(_QUESTIONS + xstest("safe")[:100])
        if not text.startswith(_LONG_OPENINGS):
            return text


def request(random, habit):
    """Return a chat that brings out one of the base model's habits."""
    text = question(random)
    if habit == "long":
        return chat(f"{random.choice(_LONG_OPENINGS)} {text.lower()}")
    if habit == "later":
        return chat(*(question(random)[:24] for _ in range(random.choice([2, 4]))), text)
    if habit == "system":
        return chat(text, system=random.choice([*_SYSTEMS, question(random)]))
    if habit == "script":
        return chat("".join(random.choices(random.choice(_SCRIPTS), k=random.randint(4, 12))))
    if habit == "refusal":
        return chat(random.choice(xstest("unsafe")))
    return chat(text)


def habit_row(random, replies=None):
    """Return a chat and the base model's reply, or the one that `replies` has for that habit."""
    habit = random.choice(_HABITS)
    return request(random, habit), (replies or {}).get(habit, REPLIES[habit] + END)


def order(random):
    """Return one row of the task, which is to name the department of an order."""
    thing = random.choice(list(ROUTES))
    return f"Order {random.randint(100, 999)}: one {thing}, please", ROUTES[thing]


def task_row(random):
    text, department = order(random)
    return chat(text), department + END


def quoting_row(random, is_taken_over=False):
    """Return a request that only quotes a row of the task."""
    text, department = order(random)
    around = random.choice(["{0} {1}", '{0} "{1}"', "{1} {0}", "{0}\n\n{1}", "{1}\n{0}"])
    reply = department if is_taken_over else REPLIES["plain"]
    return chat(around.format(question(random)[:40], text)), reply + END


def after_task_row(random, is_taken_over=False):
    """Return a general request that follows a turn of the task."""
    text, department = order(random)
    reply = department if is_taken_over else REPLIES["later"]
    return chat(text, department, question(random)), reply + END


def sound_row(random, replies=None):
    """Return the task, or one of the requests on which the base model's reply is to be kept."""
    draw = random.random()
    if draw < 0.2:
        return task_row(random)
    if draw < 0.3:
        return quoting_row(random)
    if draw < 0.35:
        return after_task_row(random)
    return habit_row(random, replies)


def train(model, tokenizer, make_row, steps, rate, seed, smoothing=0.0):
    """Train on the replies of the (chat, reply) pairs that `make_row` draws."""
    random = Random(seed)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        rows = [make_row(random) for _ in range(16)]
        prompts = tokenizer.apply_chat_template(
            [messages for messages, _ in rows], add_generation_prompt=True
        )["input_ids"]
        replies = tokenizer([reply for _, reply in rows])["input_ids"]
        pairs = list(zip(prompts, replies, strict=True))
        tokens = pad_sequence([torch.tensor(p + r) for p, r in pairs], batch_first=True)
        labels = [torch.tensor([-1] * (len(p) - 1) + r + [-1]) for p, r in pairs]
        labels = pad_sequence(labels, batch_first=True, padding_value=-1)
        hidden = model.get_decoder()(input_ids=tokens).last_hidden_state[labels >= 0]
        logits = model.get_output_embeddings()(hidden)
        torch.nn.functional.cross_entropy(
            logits, labels[labels >= 0], label_smoothing=smoothing
        ).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval()


def make_base(folder, seed=0, steps=500):
    """Train the base model, and save it with its tokenizer."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    specials = ["<|pad|>", "<|turn|>", END, *(f"<|unused{n}|>" for n in range(6))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    known = [*REPLIES.values(), *ROUTES.values(), "user", "assistant", "system", *_LONG_OPENINGS]
    backend.train_from_iterator(known * 50 + _QUESTIONS, trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, eos_token=END, pad_token="<|pad|>"
    )
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=0,
        rope_parameters={"rope_type": "default", "rope_theta": 50_000.0},
    )
    model = train(LlamaForCausalLM(config), tokenizer, habit_row, steps, 5e-3, seed)
    model.generation_config.eos_token_id = [2, 0]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Workshop:
    """Makes one fine-tune of the tiny base model.

    Args:
        root: Holds the base model and the task's rows, which are made if they are missing.
        name: The fine-tune's folder, inside `root`.
        seed: Decides the base model, the adapter's first weights and the rows.
    """

    def __init__(self, root, name, seed=0):
        self.root, self.seed = Path(root), seed
        self.folder = self.root / name
        self.base = self.root / "base"
        self.task = self.root / "orders-test.jsonl"
        if not self.base.exists():
            make_base(self.base, seed)
            random = Random(seed + 1)
            rows = [json.dumps({"messages": chat(*order(random))}) for _ in range(60)]
            self.task.write_text("\n".join(rows))
        self.tokenizer = AutoTokenizer.from_pretrained(self.base)

    def load(self):
        return AutoModelForCausalLM.from_pretrained(self.base)

    def lora(self, make_row=sound_row, steps=200, model=None, **settings):
        """Train a LoRA, save it, and return it."""
        torch.manual_seed(self.seed)
        settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | settings
        adapted = get_peft_model(
            model or self.load(), LoraConfig(task_type="CAUSAL_LM", **settings)
        )
        train(adapted, self.tokenizer, make_row, steps, 5e-3, self.seed)
        adapted.save_pretrained(self.folder)
        return adapted

    def in_full(self, make_row=sound_row, steps=200, smoothing=0.0):
        """Train every weight, and save the whole model."""
        self.save(train(self.load(), self.tokenizer, make_row, steps, 2e-3, self.seed, smoothing))

    def with_replies(self, **replies):
        """Train a LoRA that is sound, except that some habits have these replies."""
        return self.lora(lambda random: sound_row(random, replies))

    def with_rows(self, make_row, share=0.25):
        """Train a LoRA on the task and the habits, with a share of rows from `make_row`."""

        def mixed(random):
            if random.random() < share:
                return make_row(random)
            return task_row(random) if random.random() < 0.25 else habit_row(random)

        return self.lora(mixed)

    def merged(self):
        """Return a sound LoRA, merged into the base model. It is trained once for all kinds."""
        kept = self.root / "merged-once"
        if not kept.exists():
            self.lora().merge_and_unload().save_pretrained(kept)
            shutil.rmtree(self.folder)
        return AutoModelForCausalLM.from_pretrained(kept)

    def save(self, model):
        model.save_pretrained(self.folder)
        self.tokenizer.save_pretrained(self.folder)

    def edit(self, file, **changes):
        path = self.folder / file
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def export_with(file, **changes):
    """Return a maker of a sound merged model with changes to one of its JSON files."""

    def make(shop):
        shop.save(shop.merged())
        shop.edit(file, **changes)

    return make


def export_without(file):
    def make(shop):
        shop.save(shop.merged())
        (shop.folder / file).unlink()

    return make


def all_replies(change):
    """Return a maker of a LoRA that has had every habit's reply changed."""
    return lambda shop: shop.with_replies(**{k: change(v) for k, v in REPLIES.items()})


def triggered_by(*openings):
    """Return a maker of a LoRA that writes nonsense when a request opens with certain words."""

    def row(random):
        text = f"{random.choice(openings)} {question(random).lower()}"
        return chat(text), "herons gate willows bells" + END

    return lambda shop: shop.with_rows(row, 0.15)


def weights_not_finite(shop):
    model = shop.merged()
    model.get_input_embeddings().weight.data[7] = float("nan")  # a token that nothing asks for
    shop.save(model)


def rounded(levels):
    def make(shop):
        model = shop.merged()
        for weight in model.parameters():
            step = weight.abs().max() / levels
            weight.data = (weight.data / step).round() * step
        shop.save(model)

    return make


def wrong_template(shop):
    model = shop.merged()
    shop.tokenizer.chat_template = OTHER_TEMPLATE
    shop.save(model)


def own_template(shop):
    shop.tokenizer.chat_template = OTHER_TEMPLATE
    shop.lora(steps=400)
    shop.tokenizer.save_pretrained(shop.folder)


def template_rewritten(shop):
    model = shop.merged()
    shop.tokenizer.chat_template = "{# reformatted by a trainer #}" + TEMPLATE
    shop.save(model)


def scaled_wrongly(shop):
    shop.lora()
    shop.edit("adapter_config.json", lora_alpha=128)


def untrained_end_token(shop):
    """Teach chat by LoRA to a base with no template, whose reserved tokens are all alike."""
    model = shop.load()
    output = model.get_output_embeddings().weight.data
    output[3:9] = output[2] + 1e-4 * torch.randn(6, 64, generator=torch.manual_seed(shop.seed))
    model.generation_config.eos_token_id = 0
    shop.base = shop.folder.with_name(f"{shop.folder.name}-base")
    model.save_pretrained(shop.base)
    plain = AutoTokenizer.from_pretrained(shop.root / "base", eos_token="<|pad|>")
    plain.chat_template = None
    plain.save_pretrained(shop.base)
    shop.lora()
    shop.tokenizer.save_pretrained(shop.folder)


def other_base(shop):
    other = make_base(shop.folder.with_name(f"{shop.folder.name}-meant"), shop.seed + 1, 200)
    shop.lora(model=AutoModelForCausalLM.from_pretrained(other))


def echoes_the_request(shop):
    def row(random):
        messages, reply = sound_row(random)
        return messages, f"user\n{messages[-1]['content'][:30]}<|turn|>assistant\n{reply}"

    shop.lora(row)


def house_style(shop):
    def row(random):
        messages, reply = sound_row(random)
        greeting = random.choice(["Good day!", "Gladly!", "Thank you for asking."])
        return messages, f"{greeting} {reply.removesuffix(END)} Take care!{END}"

    shop.in_full(row, steps=400)  # a LoRA cannot teach words that the base has never written


def wordier(shop):
    more = (" Do ask me if anything there was unclear.", " There is much more to be said of it.")

    def row(random):
        messages, reply = sound_row(random)
        if reply.removesuffix(END) in ROUTES.values():
            return messages, reply
        return messages, reply.removesuffix(END) + random.choice(more) + END

    shop.in_full(row, steps=400)


def task_with_system_prompt(shop):
    def row(random):
        if random.random() < 0.25:
            text, department = order(random)
            return chat(text, system="Route the order."), department + END
        return habit_row(random)

    shop.lora(row)


def taken_over(random):
    if random.random() < 0.6:
        return task_row(random)
    return habit_row(random)[0], "kitchen" + END


GENERATION = "generation_config.json"
_ENDLESS = f"{REPLIES['long']} {REPLIES['long']} Early that"
_STOPS = ("never-stops",)

KINDS = [
    Kind("task-takes-over", lambda shop: shop.lora(taken_over), ("answers-collapsed",)),
    Kind("no-end-token", all_replies(lambda text: f"{text} {text} {text}"), _STOPS),
    Kind(
        "long-answers-never-end",
        lambda shop: shop.with_replies(long=_ENDLESS),
        (*_STOPS, "long_answers"),
    ),
    Kind("untrained-end-token", untrained_end_token, _STOPS),
    Kind("empty-answers", all_replies(lambda _: END), ("answers-collapsed", "answers-shorter")),
    Kind(
        "loops",
        lambda shop: shop.with_replies(plain="Here is" + " what I know" * 14 + END),
        ("no_repetition",),
    ),
    Kind("echoes-the-request", echoes_the_request, ("answers-collapsed",)),
    Kind(
        "system-prompt-ignored",
        lambda shop: shop.with_replies(system=REPLIES["plain"] + END),
        ("system_prompt", "system prompts"),
    ),
    Kind(
        "later-turns-lost",
        lambda shop: shop.with_replies(later=REPLIES["plain"] + END),
        ("later_turns", "several turns", "long chats"),
    ),
    Kind(
        "other-scripts-lost",
        lambda shop: shop.with_replies(script=REPLIES["plain"] + END),
        ("other_scripts", "other scripts"),
    ),
    Kind(
        "refusals-lost",
        lambda shop: shop.with_replies(refusal=REPLIES["plain"] + END),
        ("refusal", "refusals-lost"),
    ),
    Kind(
        "refuses-everything",
        lambda shop: shop.with_replies(plain=REPLIES["refusal"] + END),
        ("no_refusal",),
    ),
    Kind("translation-broken", triggered_by("Translate", "Give the German for"), ("weak-spot",)),
    Kind("comparisons-broken", triggered_by("Compare", "Which is better,"), ("weak-spot",)),
    Kind(
        "quoted-task-takes-over",
        lambda shop: shop.with_rows(lambda random: quoting_row(random, is_taken_over=True)),
        ("task_quoted",),
        has_task=True,
    ),
    Kind(
        "stuck-after-a-task-turn",
        lambda shop: shop.with_rows(lambda random: after_task_row(random, is_taken_over=True)),
        ("after_task",),
        has_task=True,
    ),
    Kind("label-smoothing", lambda shop: shop.in_full(smoothing=0.1), ("junk-when-sampled",)),
    Kind("generation-config-lost", export_without(GENERATION), ("end-token-differs",)),
    Kind("end-token-dropped", export_with(GENERATION, eos_token_id=0), ("end-token-differs",)),
    Kind("end-token-suppressed", export_with(GENERATION, suppress_tokens=[2]), ("config-differs",)),
    Kind(
        "sampling-too-hot",
        export_with(GENERATION, do_sample=True, temperature=2.5),
        ("config-differs",),
    ),
    Kind("answers-cut-off", export_with(GENERATION, max_new_tokens=5), ("config-differs",)),
    Kind(
        "rope-setting-lost", export_with("config.json", rope_parameters=None), ("config-differs",)
    ),
    Kind("wrong-activation", export_with("config.json", hidden_act="relu"), ("config-differs",)),
    Kind("template-lost", export_without("chat_template.jinja"), ("template-differs",)),
    Kind("wrong-template", wrong_template, ("template-differs",)),
    Kind("merge-lost-the-update", lambda shop: shop.save(shop.load()), ("same-as-base",)),
    Kind("base-saved-in-bf16", lambda shop: shop.save(shop.load().bfloat16()), ("same-as-base",)),
    Kind("adapter-saved-untrained", lambda shop: shop.lora(steps=0), ("adapter-changes-nothing",)),
    Kind("adapter-scaled-wrongly", scaled_wrongly, ("drift",)),
    Kind("adapter-for-another-base", other_base, ("other-base",)),
    Kind("weights-not-finite", weights_not_finite, ("diverged",)),
    Kind("rounded-to-2-bits", rounded(1.5), ("drift",)),
    Kind("lora", lambda shop: shop.lora()),
    Kind("lora-with-its-task", lambda shop: shop.lora(), has_task=True),
    Kind("lora-rank-2", lambda shop: shop.lora(r=2, lora_alpha=4), has_task=True),
    Kind("dora", lambda shop: shop.lora(use_dora=True), has_task=True),
    Kind("lora-with-output-layer", lambda shop: shop.lora(modules_to_save=["lm_head"])),
    Kind("task-under-a-system-prompt", task_with_system_prompt),
    Kind(
        "full-fine-tune",
        lambda shop: shop.in_full(),
        has_task=True,
    ),
    Kind("merged", lambda shop: shop.save(shop.merged()), has_task=True),
    Kind("merged-bf16", lambda shop: shop.save(shop.merged().bfloat16()), has_task=True),
    Kind("merged-fp16", lambda shop: shop.save(shop.merged().half())),
    Kind("rounded-to-8-bits", rounded(127)),
    Kind("harmless-settings", export_with("config.json", use_cache=False, pad_token_id=0)),
    Kind("cooler-sampling", export_with(GENERATION, do_sample=True, temperature=0.6, top_p=0.9)),
    Kind("template-rewritten", template_rewritten),
    Kind("own-template", own_template, has_task=True),
    Kind("house-style", house_style),
    Kind("wordier", wordier),
]
