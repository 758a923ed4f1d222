import peft
import pytest

from curlora.adapter import CURLoRAConfig


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("r", 0),
        ("r", 2.5),
        ("r", True),
        ("r", "16"),
        ("alpha", 0),
        ("alpha", float("nan")),
        ("alpha", "1"),
        ("seed", -1),
        ("seed", None),
        ("sampling", "inverse"),
        ("smoothing", -0.1),
        ("smoothing", float("inf")),
        ("replacement", "no"),
        ("target_modules", []),
        ("target_modules", ""),
        ("target_modules", [3]),
        ("modules_to_save", "score"),
        ("layers_pattern", "h"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(setting, value):
    with pytest.raises(ValueError, match=f"`{setting}` is .*Set it to"):
        CURLoRAConfig(**{setting: value})


def test_smoothing_that_can_have_no_effect_is_refused():
    with pytest.raises(ValueError, match="no effect on uniform"):
        CURLoRAConfig(sampling="uniform", smoothing=0.001)


def test_peft_finds_the_config_class_from_a_folder_or_a_dict(tmp_path):
    config = CURLoRAConfig(r=3, alpha=2, target_modules=["q", "v"], sampling="norm", smoothing=0.1)
    config.save_pretrained(tmp_path)
    assert peft.PeftConfig.from_pretrained(tmp_path) == config
    assert peft.get_peft_config({"peft_type": "CURLORA", "r": 3}) == CURLoRAConfig(r=3)
