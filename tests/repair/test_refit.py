"""The closed-form refit, judged with stock PEFT on rows that it was not fitted to."""

from random import Random

import pytest
import torch
from peft import LoraConfig

from curlora.model.language_model import LanguageModel
from curlora.model.loading import prepare_model
from curlora.repair.refit import refit
from curlora.tasks.base import Row
from tests.fine_tunes import load, nudged
from tests.support import save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")


def rows(tokens, count, seed):
    draw = Random(seed)
    return [Row(draw.choices(tokens, k=draw.randint(6, 12)), answer=3) for _ in range(count)]


def distance(model, other, some):
    inputs = [torch.tensor([row.tokens]) for row in some]
    return sum((model(input_ids=x).logits - other(input_ids=x).logits).norm() for x in inputs)


@pytest.mark.parametrize("packs", [True, False])
def test_the_update_stays_on_the_tasks_rows_and_goes_from_the_others(packs, tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama")
    folder = nudged(base, tmp_path / "tuned", LoraConfig(target_modules="all-linear"), 0.05)
    start, tuned, fitted, judged = (load(base, each) for each in (base, folder, folder, folder))
    for name, weight in fitted.named_parameters():
        if "lora_B" in name:
            weight.data *= 0.5
    wrap = prepare_model if packs else LanguageModel
    model = wrap(fitted.base_model.model, tiny_tokenizer(), None)
    assert model.packs == packs
    task, general = [10, 11, 12], [20, 21, 22, 23]
    refit(model, rows(task, 60, 0), rows(general, 60, 0), 0.5)
    judged.load_state_dict(fitted.state_dict())
    task, general = rows(task, 10, 1), rows(general, 10, 1)
    assert distance(judged, tuned, task) < 0.25 * distance(start, tuned, task)
    assert distance(judged, start, general) < 0.25 * distance(start, tuned, general)


def test_one_long_row_does_not_pad_a_thousand_short_ones(tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama", max_position_embeddings=1024)
    fitted = load(base, nudged(base, tmp_path / "tuned", LoraConfig(target_modules=["v_proj"])))
    sizes = []
    embeddings = fitted.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, given: sizes.append(given[0].numel()))
    model = LanguageModel(fitted.base_model.model, tiny_tokenizer(), None)
    refit(model, [Row([10] * 1000, answer=3)], rows([20, 21], 1000, 0), 0.5)
    assert 1000 < max(sizes) < 33_000
