import pytest
import torch


@pytest.fixture
def replays(monkeypatch):
    """A list that grows by one whenever a CUDA graph is replayed."""
    noted, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: noted.append(replay(self)))
    return noted
