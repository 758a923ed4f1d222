import pytest

from tests.experiment.amending.months import Team
from tests.support import save_tiny_encoder


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def team(tmp_path, monkeypatch, encoder, cli):
    monkeypatch.chdir(tmp_path)
    return Team(encoder, cli)
