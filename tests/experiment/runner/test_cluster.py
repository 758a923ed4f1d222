"""A real two-node Ray cluster on 127.0.0.1, with usage statistics and the dashboard off."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import curlora
from curlora.experiment.api.report import LiveResults
from curlora.experiment.runner.cluster import loopback_only
from tests.support import observations, run

pytestmark = pytest.mark.slow

# Notes where each stage trains, and kills its worker the first time that it reaches the second.
KILLER = """
import os, pathlib
import curlora

class Killer(curlora.Strategy):
    def __init__(self, log):
        self.log = pathlib.Path(log)

    def before_stage(self, learner, tasks, earlier):
        if "RAY_JOB_ID" in os.environ:
            assert not __file__.startswith(str(self.log.parent)), "not the shipped copy"
            with self.log.open("a") as file:
                print(tasks[0].name, file=file)
            if self.log.read_text().split() == ["mood", "thing"]:
                os.kill(os.getpid(), 9)
"""


@pytest.fixture
def address():
    with loopback_only():
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1"}
        cluster = Cluster(True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            yield cluster.address
        finally:
            cluster.shutdown()


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="Ray's clusters are for Linux")
def test_results_equal_the_local_ones_through_a_lost_worker_and_a_restarted_driver(
    experiment, tmp_path, address, one_thread, monkeypatch, capsys
):
    (tmp_path / "killer.py").write_text(KILLER)
    killer = {"name": f"{tmp_path}/killer.py:Killer", "log": str(tmp_path / "log")}
    experiment["methods"] = [{"adapter": "lora", "strategy": [killer, "replay"]}, "frozen"]
    experiment["training"]["dropout"] = True
    run(experiment, tmp_path / "local", device="cpu")

    update = LiveResults.update

    def stop_after_one_run(self, ended):
        update(self, ended)
        if ended and ended.method != "frozen":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LiveResults, "update", stop_after_one_run)
        curlora.run(experiment, tmp_path / "spread", ray=address)
    told = [line for line in capsys.readouterr().err.splitlines() if line.startswith("lora")]
    assert [line.partition("seed 0: ")[2] for line in told] == [
        "started",
        "stage 1 of 2 is done",
        "its worker was lost, so another takes over.",
        "started",
        "stage 1 of 2 is done",
        "stage 2 of 2 is done",
    ]
    results = run(experiment, tmp_path / "spread", ray=address)

    assert [result.status for result in results.runs] == ["done", "done"]
    assert (tmp_path / "log").read_text().split() == ["mood", "thing", "thing"]
    assert observations(tmp_path / "spread") == observations(tmp_path / "local")
    with pytest.raises(curlora.InputError, match="no machine in the cluster has 1 CPUs and 2 GPUs"):
        run(experiment, tmp_path / "other", ray=address, gpus_per_run=2)


@pytest.mark.skipif(sys.platform != "linux", reason="Ray's clusters are for Linux")
def test_a_users_adapter_is_shipped_with_the_files_that_it_imports(
    experiment, tmp_path, address, one_thread
):
    (tmp_path / "parts").mkdir()
    shutil.copy(Path(__file__).parents[3] / "examples/own_adapter.py", tmp_path / "parts/core.py")
    (tmp_path / "mine.py").write_text("from parts.core import Core")
    experiment["methods"] = [f"{tmp_path}/mine.py:Core"]
    run(experiment, tmp_path / "spread", ray=address)
    run(experiment, tmp_path / "local", device="cpu")
    assert observations(tmp_path / "spread") == observations(tmp_path / "local")


@pytest.mark.skipif(sys.platform != "linux", reason="Ray's clusters are for Linux")
def test_the_manual_s_commands_start_a_head_with_ray_s_own_authentication(
    experiment, experiment_file, tmp_path, monkeypatch
):
    manual = (Path(__file__).parents[3] / "docs/performance.md").read_text()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    lines = re.findall(r"(?m)^    (ray [^#]*)", manual.replace("6379", port))
    token, head, _ = map(str.split, lines)  # Ray refuses to join a node while held to loopback
    head += ["--include-dashboard=false", "--node-ip-address=127.0.0.1", "--block"]
    train = [
        "curlora",
        "run",
        experiment_file(experiment),
        "--method",
        "frozen",
        "--out",
        tmp_path / "out",
    ]
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    with loopback_only():
        Path.home().joinpath(".ray/auth_token").unlink()
        subprocess.run(token, check=True, capture_output=True)
        with subprocess.Popen(head, stdout=subprocess.PIPE, text=True) as node:
            try:
                assert any("Ray runtime started" in line for line in node.stdout)
                subprocess.run([*train, "--ray", f"127.0.0.1:{port}"], check=True)
            finally:
                node.terminate()
    assert curlora.load_results(tmp_path / "out").runs[0].status == "done"


def test_a_dead_address_is_refused(experiment, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(curlora.InputError, match="nothing answers there"):
            run(experiment, tmp_path / "out", ray=f"127.0.0.1:{reserved.getsockname()[1]}")


@pytest.mark.parametrize(("gpus", "calls"), [(0, 0), (1, 1)])
def test_a_worker_with_a_gpu_takes_one_run(monkeypatch, gpus, calls):
    from curlora.experiment.runner.cluster.driver import RayExecutor

    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": 1, "GPU": 1}}])
    assert RayExecutor("auto", 1, gpus)._remote(lambda: None)._max_calls == calls
