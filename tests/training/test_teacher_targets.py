"""A lesson's loss, against the KL divergence that stock Transformers and torch give."""

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.model.generation import generate
from curlora.model.learner import Learner
from curlora.model.loading import prepare_model
from curlora.model.tensors import seeded
from curlora.training.crossed_targets import CrossedTargets
from curlora.training.pool import general_prompts
from curlora.training.teacher_targets import (
    distillation_losses,
    divergences,
    record_teacher,
)
from tests.support import tiny_network, tiny_tokenizer


def learner(seed, family="llama", **changes):
    return Learner.of(prepare_model(tiny_network(family, seed=seed, **changes), tiny_tokenizer()))


@pytest.mark.parametrize(("top", "least"), [(512, 0.9999), (256, 0.5)])
@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_the_loss_is_the_divergence_along_the_teachers_answer(monkeypatch, top, least, temperature):
    monkeypatch.setattr("curlora.training.teacher_targets.TOP", top)
    prompts = general_prompts(is_chat=False)[:3]
    task = CrossedTargets(prompts, [], None, ModelTokenizer(tiny_tokenizer()), False, 4).task
    lessons = record_teacher(learner(0), task, prompts, temperature=temperature)
    found = divergences(learner(1), task, lessons, temperature=temperature)
    losses = distillation_losses(learner(1), task, lessons, temperature=temperature)
    for prompt, own, loss in zip(prompts, found, losses, strict=True):
        ids = torch.tensor([tiny_tokenizer().encode(prompt.texts[0])])
        ids = tiny_network("llama").generate(ids, max_new_tokens=3, do_sample=False)
        logits = (tiny_network("llama", seed=n)(ids).logits[0, -4:] / temperature for n in (0, 1))
        exact = kl_divergence(*(Categorical(logits=each) for each in logits))
        assert (own <= exact * 1.0001).all()
        assert (own >= exact * least).all()
        assert loss.item() == pytest.approx((0.3 * own[0] + 0.7 * own.mean()).item())


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_samples_follow_the_models_whole_distribution(family):
    model = learner(0, family).model
    with seeded(0, model.device):
        drawn = torch.tensor(generate(model, [[5, 6, 7]] * 4000, 1, (), is_sampled=True))[:, 0]
    expected = Categorical(logits=tiny_network(family)(torch.tensor([[5, 6, 7]])).logits[0, -1])
    surprise = -expected.log_prob(drawn)
    assert abs(surprise.mean() - expected.entropy()) < 4 * surprise.std() / 4000**0.5
