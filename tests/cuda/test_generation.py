"""Our own generation loop on a GPU, against each model's own forward on the CPU."""

import random

import pytest
import torch

from curlora.model.generation import generate
from curlora.model.loading import prepare_model
from tests.support import SHAPES, tiny_network, tiny_tokenizer

ENDS = list(range(0, 512, 25))  # so that rows end at different times


@pytest.mark.parametrize(("dtype", "slack"), [(torch.float32, 1e-3), (torch.bfloat16, 0.25)])
@pytest.mark.parametrize("start", [[], [7, 8, 9]], ids=["apart", "shared start"])
@pytest.mark.parametrize("family", SHAPES)
def test_each_token_is_the_likeliest_within_rounding(family, start, dtype, slack):
    draw = random.Random(0)
    prompts = [start + draw.choices(range(2, 512), k=draw.randint(1, 12)) for _ in range(9)]
    model = prepare_model(tiny_network(family).to("cuda", dtype), tiny_tokenizer())
    answers, stock = generate(model, prompts, 45, ENDS), tiny_network(family, attention="eager")
    assert sum(map(len, answers)) > 45
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = stock(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :]
        behind = logits.amax(1, keepdim=True) - logits
        assert (behind[range(len(answer)), answer] <= slack).all()
        assert len(answer) == 45 or behind[-1, ENDS].min() <= slack
