"""Check CUDA against the CPU, then time the paper's two shapes against the Trainer.

All weights and tokens are random, so nothing is downloaded. `--small` tries the script on a CPU.
"""

import argparse
import copy
import gc
import random
import warnings

import peers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from curlora.data.examples import Example, Split, TaskData
from curlora.engine import variable_length
from curlora.engine.activations import fuse_activations
from curlora.engine.formats.head import HeadTask
from curlora.engine.language_model import LanguageModel
from curlora.engine.loading import choose_device, choose_dtype
from curlora.experiment import Task, Training

SMALL = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 1001}
SMALL_MISTRAL = SMALL | {"num_key_value_heads": 2, "intermediate_size": 512, "sliding_window": 16}
# The configuration and batch size of each paper preset.
SHAPES = {
    "gpt2": ({"n_embd": 1280, "n_layer": 36, "n_head": 20}, 32),
    "mistral": ({"vocab_size": 32768, "sliding_window": None}, 8),
}
# The mean and deviation of a row's tokens in MRPC, SST-2 and Sentiment140, roughly.
LENGTHS = [(51, 14), (12, 10), (22, 11)]


def word_tokenizer():
    words = Tokenizer(models.WordLevel({str(number): number for number in range(1001)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="1000")


def random_task(rows, mean, deviation):
    draw, examples = random.Random(0), []
    for number in range(rows):
        length = round(draw.gammavariate((mean / deviation) ** 2, deviation**2 / mean)) + 1
        text = " ".join(str(draw.randrange(1000)) for _ in range(length))
        examples.append(Example(str(number), (text,), "ab"[number % 2], "random"))
    task = Task.model_validate({"name": "random", "train": "unused"})
    return TaskData(task, ["a", "b"], Split(examples), Split([]))


def build(kind, family, settings, device, dtype):
    with torch.device(device):
        return kind.from_config(transformers.AutoConfig.for_model(family, **settings), dtype=dtype)


def check_against_cpu(family, settings, device, dtype, tokenizer):
    network = build(transformers.AutoModelForCausalLM, family, settings, "cpu", torch.float32)
    rows = [tokenizer.encode(row.texts[0]) for row in random_task(8, 30, 15).train.examples]
    found = []
    for place, precision in (("cpu", torch.float32), (device, dtype)):
        model = LanguageModel(copy.deepcopy(network).to(place, precision), tokenizer)
        embeddings = model.network.get_input_embeddings().weight.requires_grad_()
        with model.training(dropout=False):
            log_probs = model.log_probs(rows, [len(row) - 1 for row in rows])
            log_probs.sum().backward()
        found.append([log_probs.detach().cpu(), embeddings.grad.float().cpu()])
    errors = [((b - a).norm() / a.norm()).item() for a, b in zip(*found, strict=True)]
    limit = 1e-4 if dtype == torch.float32 else 5e-2
    print(
        f"{family}, {dtype}: log-probabilities off by {errors[0]:.1e}, gradients by {errors[1]:.1e}"
    )
    if not max(errors) < limit:
        raise SystemExit(f"That is above {limit}.")


def time_shape(family, settings, batch_size, steps, device, dtype, tokenizer):
    network = build(transformers.AutoModelForCausalLM, family, settings, device, dtype)
    fuse_activations(network)
    model, training = LanguageModel(network, tokenizer), Training(batch_size=batch_size)
    tasks = [random_task(50 * batch_size, *length) for length in LENGTHS]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        peers.train_ours(
            model, "lora", tasks[0], training, tasks[0].train.examples[: 8 * batch_size]
        )
        print(f"{family}: peak memory {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")

    kind = transformers.AutoModelForSequenceClassification
    classifier = peers.lora_classifier(build(kind, family, settings, device, dtype), tokenizer)
    for _ in range(2):  # the first round warms up
        seconds = {"ours": 0, "Trainer": 0, "length-grouped Trainer": 0}
        for data in tasks:
            rows = HeadTask(data, training, model, {}).rows
            for name in seconds:
                picked = peers.typical_batches(rows, batch_size, steps, grouped="grouped" in name)
                if name == "ours":
                    examples = [data.train.examples[index] for index in picked]
                    seconds[name] += peers.train_ours(model, "curlora", data, training, examples)
                else:
                    some = [rows[index] for index in picked]
                    seconds[name] += peers.train_with_trainer(
                        classifier, tokenizer, some, batch_size
                    )
    for name in list(seconds)[1:]:
        print(f"{family}: {seconds[name] / seconds['ours']:.2f}x the speed of the {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    device, tokenizer = choose_device("auto" if small else "cuda"), word_tokenizer()
    dtype = getattr(torch, choose_dtype("auto", device))
    if device.type == "cuda":
        print(torch.cuda.get_device_name(device))
        print("variable-length attention:", variable_length.agrees(device, dtype, 32, 128, 8))
    for family, tiny in (("gpt2", SMALL), ("mistral", SMALL_MISTRAL)):
        for precision in dict.fromkeys((torch.float32, dtype)):
            check_against_cpu(family, tiny, device, precision, tokenizer)
        settings, batch_size = SHAPES[family]
        steps = 2 if small else 20
        time_shape(family, tiny if small else settings, batch_size, steps, device, dtype, tokenizer)
        gc.collect()


if __name__ == "__main__":
    main()
