import pytest

from benchmarks.zoo_served import Workshop


@pytest.fixture(scope="session")
def zoo_root(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture
def shop(zoo_root, tmp_path, monkeypatch):
    """Makes GGUF files of the tiny chat model's sound LoRA, which is `shop.adapter`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CURLORA_API_KEY", raising=False)
    return Workshop(zoo_root, tmp_path.name)
