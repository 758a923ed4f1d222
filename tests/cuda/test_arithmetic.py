"""Packed rows on a GPU, against each model's own eager forward on the CPU."""

import pytest
import torch

from curlora.model import attention
from curlora.model.attention import PACKED_FAMILIES
from curlora.model.loading import prepare_model
from tests.support import SHAPES, tiny_network, tiny_tokenizer

# Some are longer than the sliding window of 5.
SEQUENCES = [[7, 8, 9], [3], list(range(20, 33)), [5, 0, 6, 0], list(range(90, 99))]
LAST = [3, 1, 12, 2, 9]


def relative_error(actual, expected):
    return ((actual.cpu().float() - expected).norm() / expected.norm()).item()


def with_gradients(network, logits):
    logits.float().log_softmax(-1)[:, 11].mean().backward()
    return logits, torch.cat([weight.grad.flatten() for weight in network.parameters()])


def each_alone(family, device, dtype):
    network = tiny_network(family, attention="eager").to(device, dtype)
    rows = zip(SEQUENCES, LAST, strict=True)
    logits = [network(torch.tensor([row], device=device)).logits[0, -n:] for row, n in rows]
    return with_gradients(network, torch.cat(logits))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", SHAPES)
def test_logits_and_gradients_equal_each_example_alone(family, dtype, monkeypatch):
    model = prepare_model(tiny_network(family).to("cuda", dtype), tiny_tokenizer())
    model.network.requires_grad_()
    calls, attend = [], attention.varlen_attention
    monkeypatch.setattr(attention, "varlen_attention", lambda *a: calls.append(a[3]) or attend(*a))
    with model.training(dropout=False):
        actual = with_gradients(model.network, model.logits(model.hidden(SEQUENCES, LAST)))

    # Half precision may cost twice what it costs the model's own forward.
    exact, own = each_alone(family, "cpu", torch.float32), each_alone(family, "cuda", dtype)
    for ours, theirs, expected in zip(actual, own, exact, strict=True):
        assert relative_error(ours, expected) < max(1e-4, 2 * relative_error(theirs, expected))

    has_kernel = dtype != torch.float32 and torch.cuda.get_device_capability() >= (8, 0)
    layers = sum(len(rows.bounds) == len(SEQUENCES) + 1 for rows in calls)
    assert layers == (2 if has_kernel and family in PACKED_FAMILIES else 0)
