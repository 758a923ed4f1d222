"""Start llama-server or Ollama on the loopback address, for the tests and the zoo.

`make servers` installs both from conda-forge. Copies on the PATH are used otherwise.
"""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import requests

_INSTALLED = Path(__file__).parents[1] / ".servers"
_START_SECONDS = 120


def program(name):
    """Return the path of `llama-server`, `llama-quantize` or `ollama`, or None."""
    folders = [*map(str, _INSTALLED.glob("*/bin")), os.environ.get("PATH", "")]
    return shutil.which(name, path=os.pathsep.join(folders))


def quantize(file, out, precision):
    """Quantise a GGUF file with `llama-quantize`, and return the new file's path."""
    command = [program("llama-quantize"), file, out, precision]
    subprocess.run(command, check=True, capture_output=True)
    return out


@contextmanager
def llama_server(file, *options):
    """Serve a GGUF file, and yield the URL of its API."""
    port = _free_port()
    command = [program("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", port]
    command += ["--offline", "--threads", 1, *options]
    with _running(command, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def ollama(**modelfiles):
    """Serve a model for each Modelfile's text, under its name, and yield the URL of the API."""
    address = f"127.0.0.1:{_free_port()}"
    with TemporaryDirectory() as home:
        variables = {"HOME": home, "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
        variables |= {"OLLAMA_MODELS": f"{home}/models", "PATH": os.environ.get("PATH", "")}
        with _running([program("ollama"), "serve"], f"http://{address}/api/version", variables):
            for name, text in modelfiles.items():
                Path(home, "Modelfile").write_text(f"{text}\nPARAMETER num_thread 1\n")
                command = [program("ollama"), "create", name]
                subprocess.run(command, cwd=home, env=variables, check=True, capture_output=True)
            yield f"http://{address}/v1"


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _running(command, health_url, variables=None):
    """Run a server until the context ends, and enter it once `health_url` answers."""
    with TemporaryFile() as log, requests.Session() as session:
        session.trust_env = False
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=variables)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_up(session, health_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start: {log.read()[-2000:]}")
                time.sleep(0.05)
            yield
        finally:
            process.terminate()
            process.wait()


def _is_up(session, url):
    with suppress(requests.ConnectionError):
        return session.get(url, timeout=_START_SECONDS).ok
    return False
