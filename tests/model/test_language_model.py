"""The fast path against each model's own eager forward on each example alone."""

from itertools import pairwise

import pytest
import torch
from accelerate.utils import send_to_device
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from curlora.model import attention
from curlora.model.attention import PACKED_FAMILIES
from curlora.model.loading import prepare_model
from curlora.model.packing import pack
from curlora.training.cuda_graphs import GraphBatch, model_arguments
from tests.support import SHAPES, tiny_network, tiny_tokenizer

# Some are longer than the sliding window of 5, and token 0 is both EOS and the padding.
SEQUENCES = [[7, 8, 9], [3], list(range(20, 33)), [5, 0, 6, 0], list(range(90, 99))]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def alone(network, tokens):
    return network(torch.tensor([tokens])).logits[0]


def test_every_packed_family_is_tested():
    assert SHAPES.keys() >= PACKED_FAMILIES


@pytest.mark.parametrize("device", ["cpu", "as on a GPU"])
@pytest.mark.parametrize("family", SHAPES)
@pytest.mark.parametrize("last", [[1, 1, 1, 1, 1], [3, 1, 12, 2, 9]], ids=["read-out", "most"])
def test_logits_and_gradients_equal_each_example_alone(
    family, last, device, tokenizer, monkeypatch
):
    if device == "as on a GPU":
        monkeypatch.setattr("curlora.model.packing.GROUPING_DEVICES", ())
    reference = tiny_network(family, attention="eager")
    model = prepare_model(tiny_network(family), tokenizer)
    model.network.requires_grad_()
    assert model.packs == (family in PACKED_FAMILIES)

    expected = torch.cat([alone(reference, s)[-n:] for s, n in zip(SEQUENCES, last, strict=True)])
    with model.training(dropout=False):
        actual = model.logits(model.hidden(SEQUENCES, last))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    for logits in (actual, expected):
        logits.log_softmax(-1)[:, 11].mean().backward()
    for ours, theirs in zip(model.network.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batches_use_the_models_own_attention(family, side, tokenizer):
    model = prepare_model(tiny_network(family), tokenizer)
    batch = model.padded(SEQUENCES, 13, side)
    assert batch["attention_mask"].sum(1).tolist() == [3, 1, 13, 4, 9]
    expected = tiny_network(family, attention="eager")(**batch).logits[:, -1]
    actual = model.logits(model.hidden_at_padded_end(SEQUENCES, 13, side))
    # Padding that sees only padding within its window has no defined state.
    defined = slice(None) if side == "left" or family == "gpt2" else [2]
    torch.testing.assert_close(actual[defined], expected[defined], atol=1e-4, rtol=1e-4)


def test_accelerate_can_move_a_packed_batch():
    arguments, _ = pack(SEQUENCES, [1] * 5, torch.device("cpu"), share=False)
    moved = send_to_device(arguments, torch.device("meta"))["packing"]
    assert all(t.is_meta for t in (moved.slots, moved.real, moved.bounds, moved.wanted))


def rows_in_turn(q, k, v, bounds, *_, scale, window_size, enable_gqa):
    """Stands in for torch's CUDA kernel, by its documented contract."""
    outputs = []
    for start, end in pairwise(bounds.tolist()):
        reach = end if window_size[0] < 0 else window_size[0]
        mask = torch.ones(end - start, end - start).tril(window_size[1]).triu(-reach).bool()
        row = (states[start:end].transpose(0, 1) for states in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(*row, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_the_layout_for_variable_length_attention(family, tokenizer, monkeypatch):
    check = attention.varlen_matches_sdpa.__wrapped__
    assert not check(torch.device("cpu"), torch.float32, 4, 8, 2)  # there is no such kernel here
    monkeypatch.setattr(attention, "varlen_attn", rows_in_turn)
    assert check(torch.device("cpu"), torch.float32, 4, 8, 2)
    monkeypatch.setattr("curlora.model.packing.GROUPING_DEVICES", ())
    monkeypatch.setattr(attention, "can_use_varlen", lambda *_: True)
    monkeypatch.setattr("curlora.model.attention.scaled_dot_product_attention", None)
    model, reference = prepare_model(tiny_network(family), tokenizer), tiny_network(family)
    expected = torch.stack([alone(reference, tokens)[-1] for tokens in SEQUENCES])
    torch.testing.assert_close(
        model.logits(model.hidden(SEQUENCES)), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_the_filler_of_a_cuda_graph_changes_no_row(family, tokenizer, monkeypatch):
    monkeypatch.setattr(attention, "varlen_attn", rows_in_turn)
    model, reference = prepare_model(tiny_network(family), tokenizer), tiny_network(family)
    last = [3, 1, 12, 2, 9]
    batch = GraphBatch.of(SEQUENCES, last)
    states = model.states(model_arguments(batch.shape, batch.values))[0, batch.wanted]
    expected = torch.cat([alone(reference, s)[-n:] for s, n in zip(SEQUENCES, last, strict=True)])
    torch.testing.assert_close(model.logits(states), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("lengths", "shape"),
    [
        ([3, 1], (64, 128, 3)),
        ([60, 4], (128, 128, 3)),  # the filler row is never empty
        ([129] * 8, (1152, 256, 9)),
        ([64] * 32, (2304, 256, 33)),  # here it is the longest
    ],
)
def test_batches_are_rounded_up_to_few_shapes(lengths, shape):
    assert GraphBatch.of([[5] * n for n in lengths], [1] * len(lengths)).shape == shape


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_rows_that_start_alike_score_as_each_alone(family, tokenizer):
    start = list(range(20, 29))
    rows = [[*start, 4, 5], [*start, 6], start, start, start[:3], [9, *start]]
    model, reference = prepare_model(tiny_network(family), tokenizer), tiny_network(family)
    expected = torch.cat([alone(reference, tokens)[-2:] for tokens in rows])
    with model.eval_mode():
        actual = model.logits(model.hidden(rows, [2] * 6))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_gradient_checkpointing_replays_each_batch_with_its_own_layout(tokenizer):
    gradients = []
    for checkpointing in (False, True):
        model = prepare_model(tiny_network("gpt2"), tokenizer)
        model.network.requires_grad_()
        if checkpointing:
            model.network.gradient_checkpointing_enable()
        calls = []
        model.network.base_model.h[0].ln_1.register_forward_hook(lambda *_, c=calls: c.append(1))
        with model.training(dropout=False):
            (model.hidden(SEQUENCES)[:, 0].sum() + model.hidden(SEQUENCES[:2])[0, 1]).backward()
        assert len(calls) == (4 if checkpointing else 2)
        gradients.append(model.network.base_model.wte.weight.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_dropout_is_on_only_when_asked_for(family, tokenizer):
    model = prepare_model(tiny_network(family), tokenizer)
    with model.eval_mode():
        plain = model.hidden(SEQUENCES)
    with model.training(dropout=False):
        assert torch.equal(model.hidden(SEQUENCES), plain)
    with model.training(dropout=True):
        assert not torch.allclose(model.hidden(SEQUENCES), plain)


class LargestTensor(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if isinstance(result, torch.Tensor):
            self.numbers = max(self.numbers, result.numel())
        return result


@pytest.mark.parametrize("family", ["gpt2", "phi", "gemma2"], ids=["plain", "bias", "capped"])
@pytest.mark.parametrize("training", [False, True])
def test_logits_are_never_formed_for_a_whole_window(tokenizer, monkeypatch, family, training):
    for module in ("language_model", "log_probs"):
        monkeypatch.setattr(f"curlora.model.{module}.LOGITS_AT_ONCE", 40 * 512)
    network, tokens = tiny_network(family), list(range(511, 111, -2))
    if family == "phi":
        network.lm_head.bias.data = torch.linspace(-1, 1, 512)
    expected = alone(network, tokens).log_softmax(-1)[range(199), tokens[1:]]
    [gradient] = torch.autograd.grad(expected.sum(), network.get_input_embeddings().weight)
    model = prepare_model(network, tokenizer)
    embeddings = network.get_input_embeddings().weight.requires_grad_()
    with model.training(dropout=False) if training else model.eval_mode():
        hidden = model.hidden([tokens[:-1]], [199])
        with LargestTensor() as largest:
            actual = model.log_probs_from(hidden, [tokens], [199])
    assert largest.numbers <= 40 * 512
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    if training:
        actual.sum().backward()
        torch.testing.assert_close(embeddings.grad, gradient, atol=1e-3, rtol=1e-3)


def tokens_computed(model):
    counts = []
    embeddings = model.network.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize("group", [1, 8, 48])
@pytest.mark.parametrize("family", sorted(PACKED_FAMILIES))
def test_training_computes_a_shared_start_once_with_the_same_gradients(
    family, group, tokenizer, monkeypatch
):
    monkeypatch.setattr("curlora.model.packing._GROUP_TOKENS", group)
    start = list(range(20, 29))
    rows = [[*start, 4, 5], [9, 8], start, [*start, 6], start[:3], [*start, 4, 7, 7], start]
    model, reference = prepare_model(tiny_network(family), tokenizer), tiny_network(family)
    model.network.requires_grad_()
    counts = tokens_computed(model)
    with model.training(dropout=False):
        actual = model.logits(model.hidden(rows, [2] * 7))
    assert counts == [9 + 2 + 2 + 1 + 2]
    expected = torch.cat([alone(reference, tokens)[-2:] for tokens in rows])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    for logits in (actual, expected):
        logits.log_softmax(-1)[:, 11].mean().backward()
    for ours, theirs in zip(model.network.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("whose", ["the model's", "an adapter's"])
def test_rows_that_start_alike_each_get_their_own_dropout(whose, tokenizer):
    model = prepare_model(tiny_network("gpt2"), tokenizer)
    if whose == "an adapter's":
        get_peft_model(model.network, LoraConfig(lora_dropout=0.5, init_lora_weights=False))
    with model.training(dropout=whose == "the model's"):
        assert not torch.allclose(*model.hidden([[5, 6, 7]] * 2))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_one_token_stands_for_a_rows_padding(family, tokenizer):
    rows = [*SEQUENCES, [7, 8, 9, 0], [7, 8, 9], list(range(20, 32))]
    model, reference = prepare_model(tiny_network(family), tokenizer), tiny_network(family)
    model.network.requires_grad_()
    counts = tokens_computed(model)
    with model.training(dropout=False):
        actual = model.logits(model.hidden_at_padded_end(rows, 13, "right"))
    assert counts == [3 + 1 + 13 + 4 + 9 + 1 + 7]  # the distinct tokens, and seven of padding
    expected = reference(**model.padded(rows, 13, "right")).logits[:, -1]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    for logits in (actual, expected):
        logits.log_softmax(-1)[:, 11].mean().backward()
    for ours, theirs in zip(model.network.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


def test_a_frozen_output_layer_gives_the_gradient_of_each_tokens_own_loss(tokenizer):
    model, tokens = prepare_model(tiny_network("phi"), tokenizer), [3, 9, 200, 9, 41]
    model.network.lm_head.bias.data = torch.linspace(-1, 1, 512)
    hidden, weights = torch.randn(5, 32, requires_grad=True), torch.tensor([1, -2, 0, 0.5, 3])
    actual = model.log_probs_from(hidden, [tokens], [5])
    expected = model.network.lm_head(hidden).log_softmax(1)[range(5), tokens]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y @ weights, hidden) for y in (actual, expected))
    )
