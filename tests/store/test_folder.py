import pytest

import curlora
from tests.support import run


def test_a_name_that_ran_a_method_also_finds_it(experiment, tmp_path):
    out = tmp_path / "out"
    experiment["methods"].append({"adapter": "full", "learning_rate": {"sweep": [1e-3, 1e-2]}})
    run(experiment, out, methods=["lora", "lora+replay", "full"])
    for name, whole in (("lora+replay", "lora-4+replay"), ("lora", "lora-4")):
        assert curlora.export_model(out, method=name).name.startswith(f"{whole}-seed0")
        short, long = (curlora.predict(out, ["the cat"], method=each) for each in (name, whole))
        assert short == long
        assert curlora.gate(out, method=name, max_drop=1).passed
    with pytest.raises(curlora.InputError, match=r"Several methods fit: full lr=0\.001, full lr"):
        curlora.predict(out, ["the cat"], method="full")
