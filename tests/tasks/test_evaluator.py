"""The evaluator on its own: a model in memory, with no run and no folder."""

import random

import numpy as np
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import Trainer, TrainerCallback, TrainingArguments

from curlora import InputError
from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.config import load_experiment
from curlora.config.specs import ADAPTERS
from curlora.data.inputs import load_inputs
from curlora.model.borrowing import borrow
from curlora.model.learner import Learner
from curlora.model.loading import prepare_model
from curlora.store.measurements import EvalItem
from curlora.targets.drift import Reference, hidden_states
from curlora.tasks.evaluator import Evaluator
from curlora.training.divergence import drift as as_a_loss
from tests.support import task_rows, tiny_network, tiny_tokenizer, write_prose

TOKENIZER = tiny_tokenizer()


@pytest.fixture
def evaluator(tmp_path):
    rows = [row | {"answer": row["label"]} for row in task_rows("mood", 6)]
    common = {"eval": rows, "watch": True}
    sampled = {"format": "generation", "max_new_tokens": 2, "decoding": {"do_sample": True}}
    tasks = [
        {"name": "pick", "format": "label_words", **common},
        {"name": "say", **sampled, **common},
    ]
    text = {"source": write_prose(tmp_path), "max_tokens": 20}
    experiment = load_experiment({"model": "unused", "tasks": tasks, "perplexity": text})
    inputs, tokenizer = load_inputs(experiment, None), ModelTokenizer(TOKENIZER, 256)
    training = experiment.methods[0].training
    built = [d.task.spec.load()(d, training[name], tokenizer) for name, d in inputs.tasks.items()]
    return Evaluator(built, inputs.texts.values(), tokenizer)


@pytest.fixture
def ids(tmp_path, evaluator):
    return torch.tensor([TOKENIZER.encode((tmp_path / "prose.txt").read_text())[:20]])


def recorded(model, ids):
    sequences = [ids[0, :-1].tolist()]
    return Reference.of(model, sequences, [19], hidden_states(model, sequences, [19]))


def with_lora(network):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.2)
    torch.manual_seed(0)
    return get_peft_model(network, config)


@torch.no_grad()
def plain_kl(base_logits, logits):
    p, q = (each[0, :-1].double().softmax(-1) for each in (base_logits, logits))
    return (p * (p / q).log()).sum().item()


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_a_borrowed_model_gives_what_its_own_forward_gives(evaluator, ids, family):
    tuned, base = with_lora(tiny_network(family)).train(), tiny_network(family)
    with borrow(tuned, TOKENIZER) as model, borrow(base, TOKENIZER) as reference:
        windows = evaluator.run(Learner.of(model), EvalItem("perplexity", "prose"))
        drift = recorded(reference, ids).measure(model)
        rows = evaluator.run(Learner.of(model), EvalItem("scores", "pick"))

    output = tuned.eval()(ids, labels=ids)
    assert windows.perplexity == pytest.approx(output.loss.exp().item(), rel=1e-4)
    assert drift.tokens.tolist() == [19]
    assert drift.kl.sum() == pytest.approx(plain_kl(base(ids).logits, output.logits), rel=1e-3)
    first = task_rows("mood", 1)[0]
    whole = torch.tensor([TOKENIZER.encode(f"{first['text']} {first['label']}")])
    expected = tuned(whole).logits[0, -2].log_softmax(-1)[whole[0, -1]].item()
    assert rows.measures["log_likelihood"][0] == pytest.approx(expected, abs=1e-4)


def test_drift_from_the_recorded_base_is_that_from_the_disabled_adapter(ids):
    model = prepare_model(tiny_network("llama"), TOKENIZER)
    options = {"rank": 2, "alpha": 1, "target_modules": None, "init": "peft"}
    learner = Learner(model, ADAPTERS["lora"].load()(model, options, 0))
    base = recorded(model, ids)
    assert base.measure(model).kl.tolist() == [0]
    for weight in learner.trainable().values():
        torch.nn.init.normal_(weight, std=0.3)
    expected = plain_kl(tiny_network("llama")(ids).logits, model.network(ids).logits)
    assert expected > 0.1
    assert base.measure(model).kl == pytest.approx([expected], 1e-3)
    assert as_a_loss(learner, [ids[0, :-1].tolist()], [19]).sum().item() == pytest.approx(
        expected, 1e-3
    )


@pytest.mark.parametrize("adapt", [with_lora, lambda network: network], ids=["lora", "full"])
def test_a_trainers_weights_are_bit_identical_with_and_without_it(evaluator, tmp_path, adapt):
    measured = []

    class Measure(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            with borrow(model, TOKENIZER) as borrowed:
                torch.rand(1), random.random(), np.random.rand()  # as a user's metric might
                for task in evaluator.tasks:
                    evaluator.run(Learner.of(borrowed), EvalItem("scores", task))
                found = evaluator.run(Learner.of(borrowed), EvalItem("perplexity", "prose"))
            measured.append(found.perplexity)

    def collate(rows):
        ids = torch.tensor(rows) + random.randrange(9) + np.random.randint(9)
        return {"input_ids": ids, "labels": ids}

    def train(*callbacks):
        network = adapt(tiny_network())  # GPT-2, whose dropout is on
        arguments = TrainingArguments(
            tmp_path, max_steps=4, learning_rate=0.01, per_device_train_batch_size=2,
            gradient_checkpointing=True, save_strategy="no", dataloader_pin_memory=False,
        )  # fmt: skip
        rows = [list(range(start, start + 9)) for start in range(4)]
        Trainer(network, arguments, collate, rows, callbacks=list(callbacks)).train()
        return network.state_dict()

    watched, alone = train(Measure()), train()
    assert len(set(measured)) == 4
    assert all(torch.equal(watched[name], alone[name]) for name in alone)


def test_borrowing_leaves_no_trace_even_after_an_error(evaluator):
    network = with_lora(tiny_network("llama")).train()
    network.get_input_embeddings().eval()

    def state():
        modules = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), set(vars(m)))
            for m in network.modules()
        ]
        trainable = [weight.requires_grad for weight in network.parameters()]
        return modules, trainable, network.config._attn_implementation

    before = state()
    with pytest.raises(KeyError), borrow(network, TOKENIZER) as model:
        assert not any(module.training for module in model.network.modules())
        evaluator.run(Learner.of(model), EvalItem("scores", "say"))
        evaluator.run(Learner.of(model), EvalItem("scores", "no such task"))
    assert state() == before


def test_a_prompt_tuned_model_is_refused():
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with (
        pytest.raises(InputError, match="prompt-tuned"),
        borrow(get_peft_model(tiny_network(), config), TOKENIZER),
    ):
        pass
