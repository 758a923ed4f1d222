"""Tiny models, tiny tasks and shortcuts that the tests share."""

import json
import random
from pathlib import Path

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

FILLER = ["the", "a", "it", "was", "very", "and", "we", "saw", "then", "some", "of", "all"]
CUES = {
    "mood": {"good": ["happy", "great"], "bad": ["sad", "awful"]},
    "thing": {"animal": ["cat", "dog"], "food": ["bread", "soup"], "tool": ["saw", "drill"]},
    "size": {"big": ["huge", "vast"], "small": ["tiny", "slight"]},
}
WORDS = FILLER + [word for task in CUES.values() for words in task.values() for word in words]
WORDS += [label for task in CUES.values() for label in task]

_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SHAPES = {
    "gpt2": _SMALL,
    "gpt_neox": _SMALL | {"intermediate_size": 48},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 5},
    "qwen2": _LLAMA | _WINDOWED | {"use_sliding_window": True},
    "qwen3": _LLAMA | _WINDOWED | {"use_sliding_window": True},
    "gemma": _LLAMA,
    "gemma2": _LLAMA | _WINDOWED | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 0.5},
    "gemma3_text": _LLAMA | _WINDOWED,
    "phi": _SMALL | {"intermediate_size": 48},
    "phi3": _LLAMA | {"sliding_window": 5},
    "opt": _SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "bloom": _SMALL,
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def tiny_tokenizer(*, bos=False):
    """Byte-level BPE with a token for each of `WORDS`, an EOS token and no pad token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=["<eos>", "<bos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([f"{word} {word}" for word in WORDS], trainer)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<bos> $A", pair="<bos> $A <bos> $B", special_tokens=[("<bos>", 1)]
        )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", bos_token="<bos>")


def tiny_network(family="gpt2", *, seed=0, attention=None, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    common = {"vocab_size": 512, "max_position_embeddings": 256, "initializer_range": 0.2}
    tokens = {"eos_token_id": 0, "bos_token_id": 1, "pad_token_id": None}
    config = AutoConfig.for_model(family, **common | tokens | SHAPES.get(family, _SMALL) | changes)
    if family == "gemma2":  # as `load_network` does, for its soft-capping
        attention = attention or "eager"
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def save_tiny_model(folder, family="gpt2", **changes):
    tiny_network(family, **changes).save_pretrained(folder)
    tiny_tokenizer(bos=family != "gpt2").save_pretrained(folder)
    return folder


_ENCODER = _SMALL | {"intermediate_size": 48}
ENCODERS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "mpnet"), _ENCODER),
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    "modernbert": _ENCODER
    | {"cls_token_id": 0, "sep_token_id": 2, "initializer_cutoff_factor": 4.0},
    "electra": _ENCODER | {"embedding_size": 16},
    "deberta-v2": _ENCODER
    | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32},
}


def encoder_tokenizer(*, marks_segments):
    """A token for each of `WORDS`, and BERT's special tokens."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    special = {
        f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk", "mask")
    }
    vocabulary = {word: n for n, word in enumerate(dict.fromkeys([*special.values(), *WORDS]))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", 0), ("[SEP]", 2)],
    )
    names = ["input_ids", *["token_type_ids"] * marks_segments, "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=names, **special)


def save_tiny_encoder(folder, family="bert", kind="ForMaskedLM", *, seed=0, **changes):
    """Save a random encoder as `AutoModel{kind}` does."""
    import torch
    import transformers

    common = {"vocab_size": 64, "max_position_embeddings": 66, "initializer_range": 0.2}
    tokens = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, **common | tokens | ENCODERS[family] | changes
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        getattr(transformers, f"AutoModel{kind}").from_config(config).save_pretrained(folder)
    encoder_tokenizer(marks_segments=family in ("bert", "electra")).save_pretrained(folder)
    return folder


def task_rows(task, count, seed=0):
    """Filler words, then one word that gives the class away."""
    draw, labels = random.Random(f"{task} {seed}"), list(CUES[task])
    rows = []
    for number in range(count):
        label = labels[number % len(labels)]
        words = [*draw.choices(FILLER, k=draw.randint(3, 9)), draw.choice(CUES[task][label])]
        rows.append({"text": " ".join(words), "label": label})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_task(folder, task, train=24, evaluate=12):
    """Write a task's files, and return its entry for an experiment."""
    return {
        "name": task,
        "train": str(write_rows(folder / f"{task}-train.jsonl", task_rows(task, train))),
        "eval": str(write_rows(folder / f"{task}-eval.jsonl", task_rows(task, evaluate, seed=1))),
    }


def write_prose(folder, words=200):
    path = folder / "prose.txt"
    path.write_text(" ".join(random.Random(0).choices(WORDS, k=words)), encoding="utf-8")
    return path


def run(experiment, out, **options):
    import curlora

    return curlora.run(experiment, out, progress=False, **options)


def records(folder):
    """Each run's records, by method."""
    from curlora.store.folder import RunFolder

    return {found.info.method: found for found in RunFolder(folder).read().runs}


def observations(folder):
    """Everything that a folder's runs observed, as bytes, to compare two folders exactly."""
    files = (*folder.glob("runs/*/*/*.parquet"), *folder.glob("runs/*/*/weights.safetensors"))
    assert files
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
_HYBRID |= {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MULTIMODAL = {
    "gemma3": (_LLAMA | _WINDOWED, _TOWER | {"image_size": 32, "patch_size": 2}),
    "gemma4": (
        _LLAMA
        | _WINDOWED
        | {
            "vocab_size_per_layer_input": 512,
            "hidden_size_per_layer_input": 8,
            "global_head_dim": 8,
        },
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "qwen3_5": (
        _LLAMA | _HYBRID,
        {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    ),
    "mistral3": (
        _LLAMA | {"model_type": "mistral"},
        _TOWER | {"model_type": "pixtral", "head_dim": 8},
    ),
}


def save_multimodal_model(folder, family):
    """Save a tiny model with a vision tower, as its publisher does, and return it."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, vision = MULTIMODAL[family]
    text = text | {"vocab_size": 512, "max_position_embeddings": 256, "initializer_range": 0.2}
    text |= {"eos_token_id": 0, "bos_token_id": 1, "pad_token_id": 0}
    config = AutoConfig.for_model(family, text_config=text, vision_config=dict(vision))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = AutoModelForImageTextToText.from_config(config).eval()
    network.save_pretrained(folder)
    tiny_tokenizer(bos=True).save_pretrained(folder)
    return network
