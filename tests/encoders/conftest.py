import pytest

from tests.support import save_tiny_encoder, write_prose, write_task


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture
def experiment(tmp_path, bert):
    """Two small tasks on a tiny BERT, as a mapping that a test may change."""
    training = {"epochs": 2, "batch_size": 8, "learning_rate": 0.01, "max_length": 32}
    return {
        "model": {"name": str(bert)},
        "methods": [{"adapter": "lora", "rank": 4}],
        "training": training | {"head_learning_rate": 0.05},
        "tasks": [write_task(tmp_path, "mood"), write_task(tmp_path, "thing")],
        "perplexity": {"source": str(write_prose(tmp_path)), "window": 32},
    }
