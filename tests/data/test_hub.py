"""The Hub route, against a stand-in server on loopback."""

import hashlib
import io
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from curlora.config import load_experiment
from curlora.data.inputs import load_inputs
from curlora.errors import InputError

GLUE = "/datasets/nyu-mll/glue/resolve/main"
TWEETS = "/datasets/stanfordnlp/sentiment140/resolve/refs%2Fconvert%2Fparquet/sentiment140"
WIKI = "/datasets/Salesforce/wikitext/resolve/main/wikitext-2-raw-v1"
PAIRS = {"sentence1": ["a", "b"], "sentence2": ["c", "d"], "label": [0, 1]}
SENTENCES = {"sentence": ["dull ", "fine "], "label": [0, 1]}
TABLES = {
    f"{GLUE}/mrpc/train-00000-of-00001.parquet": PAIRS,
    f"{GLUE}/mrpc/validation-00000-of-00001.parquet": PAIRS,
    f"{GLUE}/sst2/train-00000-of-00001.parquet": SENTENCES,
    f"{GLUE}/sst2/validation-00000-of-00001.parquet": SENTENCES,
    f"{TWEETS}/test/0000.parquet": {"text": ["x", "y", "z"], "sentiment": [0, 2, 4]},
    f"{TWEETS}/train/0000.parquet": {"text": ["v", "w"], "sentiment": [0, 4]},
    f"{WIKI}/test-00000-of-00001.parquet": {"text": ["one\n", "", "two\n"]},
}


class StandIn(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = io.BytesIO()
        pq.write_table(pa.table(TABLES[self.path]), body)
        self.send_response(200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body.getvalue()).hexdigest())
        self.send_header("Content-Length", str(len(body.getvalue())))
        self.end_headers()
        return body.getvalue()

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    def point_at(port):
        template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    return point_at


def test_builtin_data_comes_from_the_hub_and_then_from_the_cache(use_hub):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use_hub(server.server_port)
        try:
            inputs = load_inputs(load_experiment("quick"), None)
        finally:
            server.shutdown()
    tweets = inputs.tasks["sentiment140"]
    assert [row.label for row in tweets.train.examples] == ["negative", "neutral", "positive"]
    assert [row.texts for row in tweets.eval.examples] == [("v",), ("w",)]
    assert inputs.tasks["mrpc"].eval.examples[1].texts == ("b", "d")
    assert inputs.texts["wikitext2"].text == "one\n\n\n\n\ntwo\n"

    offline = load_inputs(load_experiment("quick"), None)
    assert offline.tasks["sentiment140"].eval.digest == tweets.eval.digest


def test_with_no_hub_the_error_names_data_dir_and_nothing_waits_to_retry(use_hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("waited for a retry"))
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        use_hub(reserved.getsockname()[1])
        with pytest.raises(InputError, match=r"nyu-mll/glue.*cannot be reached.*--data-dir"):
            load_inputs(load_experiment("quick"), None)
