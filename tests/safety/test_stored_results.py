"""A stored result belongs to what was really loaded, and no flipped bit is believed."""

import shutil
from pathlib import Path
from random import Random

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

import curlora
from curlora import InputError
from curlora.checkpoints.snapshots import Snapshot
from curlora.targets.reply_batch import ReplyBatch
from tests.fine_tunes import load, merged
from tests.safety.project import COMMANDS, carry_out, contents

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def diff(*arguments, **options):
    return curlora.diff(*arguments, limit=2, progress=False, **options)


def flipped(content, draw, within=None):
    place = draw.randrange(min(within or len(content), len(content)))
    return content[:place] + bytes([content[place] ^ 1 << draw.randrange(8)]) + content[place + 1 :]


def header_size(content):
    return 8 + int.from_bytes(content[:8], "little")


@pytest.mark.parametrize("name", ["run", "diff", "classifiers", "score", "watch"])
def test_no_flipped_bit_in_a_record_changes_a_result(project, name):
    carry_out(COMMANDS[name][1])
    draw, expected, refused = Random(name), curlora.load_results("out").model_dump(), 0
    derived = ("results.json", "report.html")
    stored = {f: c for f, c in sorted(contents("out").items()) if c and f.name not in derived}
    records = [file for file in stored if file.suffix == ".json"]
    tables = [file for file in stored if file.suffix == ".parquet"]
    for file in draw.choices(records, k=150) + draw.choices(tables, k=10):
        file.write_bytes(flipped(stored[file], draw))
        try:
            assert curlora.load_results("out").model_dump() == expected, file
        except InputError:
            refused += 1
        file.write_bytes(stored[file])
    assert refused > 100


def test_no_flipped_bit_in_the_header_of_weights_is_believed(project):
    carry_out(COMMANDS["run"][1])
    file, draw = Path("out/runs/m-seed0/stage-1/weights.safetensors"), Random(0)
    content, expected = file.read_bytes(), Snapshot.read(file)
    for _ in range(1000):
        file.write_bytes(flipped(content, draw, header_size(content)))
        try:
            found = Snapshot.read(file)
        except InputError:
            continue
        assert expected.notes.items() <= found.notes.items()
        torch.testing.assert_close(found.tensors, expected.tensors, rtol=0, atol=0)
    file.write_bytes(content.replace(b"good", b"goof"))
    with pytest.raises(InputError, match="is damaged"):
        curlora.predict("out", ["the cat"])


def test_a_cache_with_flipped_bits_gives_the_same_diff(project):
    expected, draw = diff("harmed", out="first"), Random(0)
    diff("sound", out="other")
    for trial in range(3):
        for file, content in sorted(contents(constants.HF_ASSETS_CACHE).items()):
            within = header_size(content) if file.suffix == ".safetensors" else None
            file.write_bytes(flipped(content, draw, within))
        assert diff("harmed", out=f"again-{trial}") == expected


@pytest.mark.parametrize("victim", ["whole", "base"])
def test_weights_that_are_saved_over_during_a_diff_leave_no_result(project, monkeypatch, victim):
    """The model is broken, and sound weights take the place of one side while it is measured."""
    merged("base", Path("harmed"), "whole")
    other = {"whole": "base", "base": "whole"}[victim]
    file, original = Path(victim, "model.safetensors"), ReplyBatch.finish_one
    own = file.read_bytes()

    def save_over(*arguments, **options):
        monkeypatch.setattr(ReplyBatch, "finish_one", original)
        Path(shutil.copy(Path(other, file.name), "saving")).replace(file)
        return original(*arguments, **options)

    monkeypatch.setattr(ReplyBatch, "finish_one", save_over)
    with pytest.raises(InputError, match="changed while it was in use"):
        diff("whole", "base")
    file.write_bytes(own)
    assert diff("whole", "base").models[0].status == "broken"


@pytest.mark.parametrize("change", ["torch", "transformers", "peft", "tokenizers", "template"])
def test_other_libraries_or_templates_are_not_answered_from_the_cache(
    project, measured, monkeypatch, change
):
    (templates := Path("base/additional_chat_templates")).mkdir()
    shutil.copy("base/chat_template.jinja", templates / "tool_use.jinja")
    diff("sound")
    measured.clear()
    diff("sound")
    assert not measured
    if change == "template":
        with (templates / "tool_use.jinja").open("a") as file:
            file.write(" ")
    else:
        monkeypatch.setattr(f"{change}.__version__", "99.0.0")
    diff("sound")
    assert measured == {"the base model", "sound"}


@pytest.mark.parametrize("base", [None, "base"])
def test_a_hook_on_a_model_in_memory_counts(project, base):
    model = load("base", Path("sound")) if base is None else load("base", Path("base"))
    assert diff(model, base).models[0].drift[0].kl.value < 0.01
    lora = [layer for name, layer in model.named_modules() if name.endswith("lora_B.default")]
    (lora[-1] if lora else model.model.norm).register_forward_hook(lambda _, __, out: out + 5)
    assert diff(model, base).models[0].drift[0].kl.value > 0.5


def test_a_hook_on_a_base_in_memory_counts(project):
    base, tuned = (AutoModelForCausalLM.from_pretrained("base") for _ in range(2))
    assert diff(tuned, base).models[0].drift[0].kl.value < 0.01
    base.model.norm.register_forward_hook(lambda _, __, out: out + 5)
    assert diff(tuned, base).models[0].drift[0].kl.value > 0.5
