"""Time and memory of one training step: CURLoRA against PEFT's LoRA at the same rank.

The model has DistilGPT-2's shape, random weights and a two-way head, so nothing is downloaded. The
methods take turns, and each pair of steps gives one ratio, so a busy machine slows both alike.
"""

import argparse
import copy
import itertools
import statistics
import time

import peft
import torch
import transformers

from curlora.adapter import CURLoRAConfig

TARGETS = {"query, key, value": ["c_attn"], "all linear": "all-linear"}


class TrainingConfig:
    def __init__(self, base, config, tokens):
        self.model = peft.get_peft_model(copy.deepcopy(base), config).train()
        trainable = [value for value in self.model.parameters() if value.requires_grad]
        self.optimizer = torch.optim.AdamW(trainable, lr=2.5e-4)
        self.tokens = tokens
        self.step()  # creates the optimizer's state

    def step(self):
        labels = self.tokens[:, 0] % 2
        self.model(input_ids=self.tokens, labels=labels, use_cache=False).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self):
        start = time.perf_counter()
        self.step()
        return time.perf_counter() - start

    def peak_bytes(self):
        """The tensors held between steps, plus the most that a step adds to them."""
        states = [value for state in self.optimizer.state.values() for value in state.values()]
        held = [*self.model.parameters(), *self.model.buffers(), *states]
        with torch.profiler.profile(profile_memory=True) as profiler:
            self.step()
        events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        changes = [event.nbytes() for event in events if event.name() == "[memory]"]
        return sum(tensor.nbytes for tensor in held) + max(itertools.accumulate(changes))


def compare(base, targets, tokens, rank, rounds):
    shared = {"r": rank, "target_modules": targets, "task_type": "SEQ_CLS"}
    lora = TrainingConfig(
        base, peft.LoraConfig(lora_alpha=rank, fan_in_fan_out=True, **shared), tokens
    )
    ours = TrainingConfig(base, CURLoRAConfig(**shared), tokens)

    seconds = {lora: [], ours: []}
    for number in range(rounds):
        for training in (lora, ours) if number % 2 else (ours, lora):
            seconds[training].append(training.seconds())
    ratios = [mine / theirs for mine, theirs in zip(seconds[ours], seconds[lora], strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4)

    frozen = sum(value.nbytes for value in base.parameters())
    lora_memory, our_memory = ((training.peak_bytes() - frozen) / 2**20 for training in seconds)
    return [
        f"{statistics.median(seconds[lora]) * 1000:.0f} ms",
        f"{median:.2f} ({low:.2f} to {high:.2f})",
        f"{lora_memory:.0f} MiB",
        f"{our_memory / lora_memory:.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()

    torch.manual_seed(0)
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config = transformers.GPT2Config(n_layer=6, pad_token_id=0, **no_dropout)
    base = transformers.GPT2ForSequenceClassification(config)
    tokens = torch.randint(1, config.vocab_size, (4, 64))

    print(f"Rank {options.rank}, 4 x 64 tokens, float32, CPU threads: {torch.get_num_threads()}.")
    print("Memory is the peak beyond the frozen weights. Time ratios are a median (quartiles).\n")
    print("| targets | LoRA's time | CURLoRA / LoRA | LoRA's memory | CURLoRA / LoRA |")
    print("|---|---|---|---|---|")
    for name, targets in TARGETS.items():
        cells = compare(base, targets, tokens, options.rank, options.rounds)
        print(f"| {' | '.join([name, *cells])} |")


if __name__ == "__main__":
    main()
