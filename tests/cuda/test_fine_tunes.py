"""`diff` and `repair` on a GPU, against the CPU and against stock PEFT."""

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

import curlora
from tests.fine_tunes import (
    assert_is_mended,
    load,
    merged,
    nudged,
    save_chat_model,
    save_ruined_lora,
    write_job,
)
from tests.support import write_prose

pytestmark = pytest.mark.filterwarnings("ignore")

ON_GPU = {"device": "cuda", "progress": False}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def ruined(base, tmp_path_factory):
    return save_ruined_lora(base, tmp_path_factory.mktemp("tuned") / "ruined")


def diff(tuned, base, out, **options):
    [model] = curlora.diff(tuned, base, limit=20, out=out, **ON_GPU | options).models
    return model


@pytest.mark.parametrize("form", ["adapter", "whole", "in memory"])
def test_diff_finds_what_it_does_on_the_cpu(base, ruined, tmp_path, form):
    wanted = {"tasks": write_job(tmp_path), "texts": write_prose(tmp_path)}
    expected = diff(ruined, base, tmp_path / "cpu", device="cpu", **wanted)
    given = {
        "adapter": (ruined, base),
        "whole": (merged(base, ruined, tmp_path / "whole"), base),
        "in memory": (load(base, ruined).cuda(), None),
    }
    actual = diff(*given[form], tmp_path / "gpu", **wanted)
    assert actual.status == expected.status == "broken"
    assert actual.gain == pytest.approx(expected.gain, abs=0.05)
    for ours, theirs in zip(actual.drift, expected.drift, strict=True):
        assert ours.kl.value == pytest.approx(theirs.kl.value, rel=0.05)


@pytest.mark.parametrize("form", ["itself", "adapter", "whole"])
def test_rounding_raises_no_alarm(base, tmp_path, form):
    config = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    slight = nudged(base, tmp_path / "slight", config, size=1e-3)
    given = {"itself": base, "adapter": slight, "whole": merged(base, slight, tmp_path / "whole")}
    found = diff(given[form], base, tmp_path / "out")
    assert found.status == "intact"
    assert found.drift[0].kl.value < (1e-6 if form == "itself" else 1e-2)


@pytest.mark.parametrize("is_whole", [False, True])
def test_what_a_gpu_mends_is_mended_on_the_cpu(base, ruined, tmp_path, is_whole):
    tuned = merged(base, ruined, tmp_path / "whole") if is_whole else ruined
    found = curlora.repair(tuned, write_job(tmp_path), tmp_path / "out", base=base, **ON_GPU)
    assert found.mended and found.steps, found.problems
    assert_is_mended(load(base, tmp_path / "out"), base)


def test_the_weights_that_are_written_are_not_rounded_to_bfloat16(base, ruined, tmp_path):
    whole, out = merged(base, ruined, tmp_path / "whole"), tmp_path / "out"
    curlora.repair(whole, out=out, base=base, scale=0.3, **ON_GPU)
    start, end, scaled = (load_file(each / "model.safetensors") for each in (base, whole, out))
    torch.testing.assert_close(scaled, {key: start[key].lerp(end[key], 0.3) for key in start})
