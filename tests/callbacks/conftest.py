import pytest

from tests.support import TEMPLATE, save_tiny_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("chat"), "llama", max_position_embeddings=512)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(autouse=True)
def _own_accelerator_state(monkeypatch):
    """Accelerate keeps the precision of the first trainer, in a singleton and the environment."""
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
