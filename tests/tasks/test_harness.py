"""The public benchmarks' prompts and scores, on made-up rows, against a plain forward pass."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import curlora
from curlora.config import load_experiment
from curlora.data.inputs import load_inputs
from tests.support import SHARED_DATA, records, run, save_tiny_model, tiny_network, tiny_tokenizer

ARC = {
    "question": "a cat",
    "choices": {"text": ["saw the dog", "soup"], "label": ["1", "2"]},
    "answerKey": "2",
}
SCIQ = {"question": "a cat", "support": " It was.", "correct_answer": "dog"}
SCIQ |= {"distractor3": "cat", "distractor1": "soup", "distractor2": "the bread"}
MMLU = {"question": " a cat ", "subject": "pet_care", "choices": ["w", "x", "y", "z"], "answer": 2}
HEADING = "The following are multiple choice questions (with answers) about pet care.\n\n"
ASKED = "Question: a cat\nAnswer:"
# Each row, the harness's requests for it, and the right one.
CASES = {
    "arc_easy": (ARC, [(ASKED, " saw the dog"), (ASKED, " soup")], 1),
    "piqa": (
        {"goal": "a cat", "sol1": "dog", "sol2": "the soup", "label": 0},
        [(ASKED, " dog"), (ASKED, " the soup")],
        0,
    ),
    "sciq": (
        SCIQ,
        [(f"It was.\n{ASKED}", f" {x}") for x in ("soup", "the bread", "cat", "dog")],
        3,
    ),
    "mmlu": (
        MMLU,
        [(f"{HEADING}a cat\nA. w\nB. x\nC. y\nD. z\nAnswer:", f" {x}") for x in "ABCD"],
        2,
    ),
    "winogrande": (
        {"sentence": "the _ was sad ", "option1": "cat", "option2": "dog", "answer": "2"},
        [("the cat", " was sad"), ("the dog", " was sad")],
        1,
    ),
    "lambada_openai": ({"text": "we saw a zebra"}, [("we saw a", " zebra")], 0),
}


def write(folder, name, rows, split=None):
    split = split or ("validation" if name in ("piqa", "winogrande") else "test")
    (folder / name).mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / name / f"{split}.parquet")


def log_likelihood(context, continuation):
    whole, start = (
        tiny_tokenizer().encode(context + continuation),
        len(tiny_tokenizer().encode(context)),
    )
    log_probs = tiny_network()(torch.tensor([whole])).logits[0].log_softmax(-1)
    return sum(log_probs[n - 1, whole[n]].item() for n in range(start, len(whole)))


@pytest.mark.parametrize("name", CASES)
def test_an_experiment_watches_a_benchmark(experiment, tmp_path, name):
    row, requests, right = CASES[name]
    write(tmp_path, name, [row])
    run(experiment | {"tasks": [name], "methods": ["frozen"]}, tmp_path / "out", data_dir=tmp_path)
    found = records(tmp_path / "out")["frozen"].initial.predictions[name]
    expected = torch.tensor([log_likelihood(*request) for request in requests])
    assert found.measures["log_likelihood"] == pytest.approx([expected[right].item()], abs=1e-3)
    assert found.scores.tolist() == [expected.argmax() == right and len(requests) > 1]


def test_gsm8k_has_five_examples_and_both_of_the_harness_s_filters(
    experiment, tmp_path, monkeypatch
):
    write(
        tmp_path,
        "gsm8k",
        [{"question": f"q{n}", "answer": f"so\n#### {n}"} for n in range(9)],
        "train",
    )
    write(tmp_path, "gsm8k", [{"question": "a cat", "answer": "so\n#### 1,200"}] * 4)
    replies = [" 7\n#### 1200.", " It is $1,200.", " #### 1200.0", " #### 3 Question: #### 1200"]
    monkeypatch.setattr(
        "curlora.tasks.harness.generate", lambda *_, **__: [*map(tiny_tokenizer().encode, replies)]
    )
    experiment |= {"tasks": ["gsm8k"], "methods": ["frozen"]}
    [prompt, _] = (
        load_inputs(load_experiment(experiment), tmp_path).tasks["gsm8k"].eval.examples[0].texts
    )
    assert prompt.count("\nAnswer: so\n#### ") == 5 and prompt.endswith(f"\n\n{ASKED}")
    run(experiment, tmp_path / "out", data_dir=tmp_path)
    found = records(tmp_path / "out")["frozen"].initial.predictions["gsm8k"]
    assert (found.scores.tolist(), found.measures["flexible_extract"].tolist()) == (
        [1, 0, 0, 0],
        [1, 1, 0, 0],
    )


def test_gsm8k_stops_at_every_end_token_of_the_model(experiment, tmp_path, monkeypatch):
    for split in ("train", "test"):
        write(tmp_path, "gsm8k", [{"question": "a cat", "answer": "so\n#### 1"}] * 6, split)
    model = save_tiny_model(tmp_path / "model", eos_token_id=[0, 77])
    ends = set()

    def note(model, prompts, end_tokens, **_):
        ends.update(end_tokens)
        return [[5]] * len(prompts)

    monkeypatch.setattr("curlora.tasks.harness.generate", note)
    experiment |= {"model": str(model), "tasks": ["gsm8k"], "methods": ["frozen"]}
    run(experiment, tmp_path / "out", data_dir=tmp_path)
    assert ends == {0, 77}


def test_a_file_of_one_s_own_may_have_a_benchmark_s_name(experiment):
    task = {
        "name": "mmlu",
        "watch": True,
        "format": "label_words",
        "eval": experiment["tasks"][0]["eval"],
    }
    assert load_experiment(experiment | {"tasks": [task]}).tasks[0].format == "label_words"
    with pytest.raises(curlora.InputError, match="is a benchmark"):
        load_experiment(experiment | {"tasks": [{"name": "mmlu", "watch": False}]})


@pytest.mark.real_data
def test_every_row_of_the_real_benchmarks_is_read():
    sizes = {
        "arc_easy": 2376,
        "arc_challenge": 1172,
        "piqa": 1838,
        "winogrande": 1267,
        "sciq": 1000,
    }
    sizes |= {"lambada_openai": 5153, "mmlu": 14042, "gsm8k": 1319}
    inputs = load_inputs(
        load_experiment({"model": "x", "tasks": [*sizes], "perplexity": None}), SHARED_DATA
    )
    assert {name: len(data.eval) for name, data in inputs.tasks.items()} == sizes
    assert not inputs.notices
