import random

import pytest
import torch

from curlora.model.attention import PACKED_FAMILIES
from curlora.model.continuous_batch import ContinuousBatch, Generation
from curlora.model.generation import generate
from curlora.model.loading import prepare_model
from tests.support import tiny_network, tiny_tokenizer

ENDS = list(range(0, 512, 25))  # so that rows end at different times


def prompts():
    draw = random.Random(0)
    own = [draw.choices(range(2, 512), k=draw.randint(1, 12)) for _ in range(9)]
    return [*([7, 8, 9, *tokens] for tokens in own), [7, 8], [7, 8], [300]]


@pytest.mark.parametrize("family", sorted(PACKED_FAMILIES))
def test_a_batch_writes_what_transformers_does_for_each_row_alone(family):
    stock, expected = tiny_network(family), []
    for prompt in prompts():
        whole = stock.generate(torch.tensor([prompt]), max_new_tokens=45, eos_token_id=ENDS)
        expected.append([t for t in whole[0, len(prompt) :].tolist() if t not in ENDS])
    assert len(set(map(len, expected))) > 1 and max(map(len, expected)) > 32
    model = prepare_model(tiny_network(family), tiny_tokenizer())
    assert generate(model, prompts(), 45, ENDS) == expected


def test_a_stop_string_may_span_tokens():
    model = prepare_model(tiny_network("llama"), tiny_tokenizer())
    whole = generate(model, prompts(), 30, ())
    decode = model.tokenizer.decode
    pairs = (decode(row[n : n + 2]) for row in whole for n in range(5, 25))
    stop = next(pair for pair in pairs if pair.isascii() and len(pair) > 3)
    ends = [next((n for n in range(31) if stop in decode(row[:n])), 30) for row in whole]
    assert min(ends) < 30
    assert generate(model, prompts(), 30, (), [stop]) == [
        r[:n] for r, n in zip(whole, ends, strict=True)
    ]


@pytest.mark.parametrize(
    "decoding", [{"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 2}, {"min_length": 14}]
)
def test_padding_does_not_count_in_a_penalty(decoding):
    stock, expected = tiny_network("llama"), []
    stock.lm_head.weight.data[0] *= 4  # the pad token, which a penalty would hold back
    for prompt in prompts():
        whole = stock.generate(torch.tensor([prompt]), max_new_tokens=12, **decoding)
        expected.append([token for token in whole[0, len(prompt) :].tolist() if token])
    assert (
        generate(prepare_model(stock, tiny_tokenizer()), prompts(), 12, [0], **decoding) == expected
    )


@pytest.mark.parametrize("decoding", [{}, {"repetition_penalty": 2.0}])
def test_cudnn_is_left_out_while_generating(decoding):
    model, seen = prepare_model(tiny_network("llama"), tiny_tokenizer()), set()
    model.network.model.norm.register_forward_hook(
        lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled())
    )
    generate(model, prompts(), 3, (), **decoding)
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("room", [10_000, 150, 1])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_requests_that_join_a_running_batch_get_what_transformers_writes(family, room, monkeypatch):
    monkeypatch.setattr("curlora.model.continuous_batch.cache_positions", lambda _: room)
    stock = tiny_network(family)
    batch = ContinuousBatch(prepare_model(tiny_network(family), tiny_tokenizer()))
    long, short = Generation(prompts()[:5], 70, [0]), Generation(prompts()[5:], 3, ENDS)
    late = Generation(prompts()[3:], 20, ENDS)
    batch.add(short)
    batch.add(long)
    first = batch.finish_one()
    batch.add(late)
    assert {first, batch.finish_one(), batch.finish_one()} == {long, short, late}
    assert first is short or room < 10_000
    for request in (long, short, late):
        ends = request.end_tokens
        for prompt, written in zip(request.prompts, request.outputs, strict=True):
            limits = {"max_new_tokens": request.max_new_tokens, "eos_token_id": ends}
            whole = stock.generate(torch.tensor([prompt]), **limits)[0, len(prompt) :].tolist()
            assert written == [token for token in whole if token not in ends]


def test_the_cache_holds_no_more_rows_than_it_has_room_for(monkeypatch):
    monkeypatch.setattr("curlora.model.continuous_batch.cache_positions", lambda _: 1000)
    model, rows = prepare_model(tiny_network("llama"), tiny_tokenizer()), []
    model.network.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    generate(model, [[5 + n] * 10 for n in range(30)], 190, ())
    assert 2 <= max(rows) <= 1000 // 200


@pytest.mark.parametrize("family", sorted(PACKED_FAMILIES))
def test_rows_with_one_system_prompt_get_what_transformers_writes(family):
    system = list(range(40, 52))
    rows = [system, system, *(system + prompt for prompt in prompts())]
    stock = tiny_network(family)
    whole = [stock.generate(torch.tensor([r]), max_new_tokens=40, eos_token_id=ENDS) for r in rows]
    expected = [
        [token for token in written[0, len(row) :].tolist() if token not in ENDS]
        for row, written in zip(rows, whole, strict=True)
    ]
    model = prepare_model(tiny_network(family), tiny_tokenizer())
    assert generate(model, rows, 40, ENDS) == expected


def test_a_prefix_that_all_rows_share_takes_room_only_once(monkeypatch):
    monkeypatch.setattr("curlora.model.continuous_batch.cache_positions", lambda _: 300)
    model, rows = prepare_model(tiny_network("llama"), tiny_tokenizer()), []
    model.network.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    generate(model, [[4] * 100 + [5 + n] for n in range(30)], 3, ())
    assert max(rows) == 30
