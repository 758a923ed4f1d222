"""Downloading through the real Hub libraries, against stand-in servers on loopback."""

import hashlib
import io
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import config
from huggingface_hub import constants

from curlora.config import load_experiment
from curlora.data.hub import HubError, fetch_file
from curlora.data.inputs import load_inputs
from curlora.errors import InputError
from tests.data.helpers import pairs, read_task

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
OLD, NEW, CONVERTED = "a" * 40, "b" * 40, "c" * 40
COMMITS = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW, "converted": CONVERTED, CONVERTED: CONVERTED}
LANGUAGES, SPLITS = ("en", "fr"), ("train", "test")


class FileServer(BaseHTTPRequestHandler):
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
    with ThreadingHTTPServer(("127.0.0.1", 0), FileServer) as server:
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


def files_at(commit):
    features = [
        {"name": "text", "dtype": "string"},
        {"name": "label", "dtype": {"class_label": {"names": {"0": "bad", "1": "good"}}}},
    ]
    card = {
        "configs": [{"config_name": it, "data_dir": it} for it in LANGUAGES],
        "dataset_info": [{"config_name": it, "features": features} for it in LANGUAGES],
    }
    files = {"README.md": f"---\n{json.dumps(card)}\n---\n".encode()} if commit != CONVERTED else {}
    for language in LANGUAGES:
        for split in SPLITS:
            texts, body = [f"{language} {split} {commit[0]}", "other"], io.BytesIO()
            pq.write_table(pa.table({"text": texts, "label": [1, 0]}), body)
            files[f"{language}/{split}.parquet"] = body.getvalue()
    return files


def hub_response(path, asked):
    """Return the response's body (or the Hub's error code), and the commit."""
    found = re.fullmatch(r"(?:/api)?/datasets/us/reviews(?:/([\w-]+)/([^/]+)/?(.*))?", path)
    if not found:
        return "RepoNotFound", ""
    kind, revision, name = found[1], found[2] or "main", found[3]
    if revision not in COMMITS:
        return "RevisionNotFound", ""
    files = files_at(commit := COMMITS[revision])
    if kind == "resolve":
        return files.get(name, "EntryNotFound"), commit
    entries = [{"type": "directory", "path": it, "oid": it} for it in LANGUAGES] + [
        {"type": "file", "path": it, "size": len(body), "oid": it} for it, body in files.items()
    ]
    listing = {
        "tree": [it for it in entries if it["path"].rpartition("/")[0] == name or "=true" in asked],
        "paths-info": [it for it in entries if f"paths={it['path']}&" in f"{asked}&"],
    }.get(
        kind, {"id": "us/reviews", "sha": commit, "siblings": [{"rfilename": it} for it in files]}
    )
    if kind == "tree":
        listing = [it for it in listing if it["path"].startswith(f"{name}/" if name else "")]
    return json.dumps(listing).encode(), commit


class DatasetServer(BaseHTTPRequestHandler):
    refusals, downloads = [], []

    def do_HEAD(self):
        if self.refusals:
            self.send_error(self.refusals.pop())
            return b""
        self.downloads.extend(re.findall(r"\w+/\w+\.parquet", self.path) * (self.command == "GET"))
        url = urlsplit(self.path.replace("refs%2Fconvert%2Fparquet", "converted"))
        posted = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        body, commit = hub_response(unquote(url.path), unquote(posted or url.query))
        self.send_response(404 if isinstance(body, str) else 200)
        if isinstance(body, str):
            self.send_header("X-Error-Code", body)
            body = b""
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serve the data set inside a `with` block. Outside it, connections are refused."""

    def point_at(port):
        address = f"http://127.0.0.1:{port}"
        resolve = "{repo_id}/resolve/{revision}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"{address}/{resolve}/{{filename}}"
        )
        monkeypatch.setattr(config, "HF_ENDPOINT", address)
        monkeypatch.setattr(config, "HUB_DATASETS_URL", f"{address}/datasets/{resolve}/{{path}}")

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
    for other_host in ("USE_PARQUET_EXPORT", "HF_UPDATE_DOWNLOAD_COUNTS"):
        monkeypatch.setattr(config, other_host, False)

    @contextmanager
    def serving():
        with ThreadingHTTPServer(("127.0.0.1", 0), DatasetServer) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            point_at(server.server_port)
            try:
                yield
            finally:
                server.shutdown()
                point_at(closed.getsockname()[1])

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(closed.getsockname()[1])
        yield serving


def reviews(**source):
    return read_task({"hub": "us/reviews", "config": "fr", "split": "test", **source})


def test_by_id_config_split_and_revision_and_then_from_the_cache(hub, monkeypatch):
    with hub():
        assert pairs(reviews(config="en", split="train").eval)[0] == ("en train b", "good")
        assert pairs(reviews(revision="v1").eval) == [("fr test a", "good"), ("other", "bad")]

    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("waited for a retry"))
    cached = reviews(revision=OLD)
    assert pairs(cached.eval)[0] == ("fr test a", "good")
    assert "cached copy" in cached.notices[0]
    for absent in ({"revision": NEW}, {"hub": "us/others"}):
        with pytest.raises(InputError, match="cannot be reached"):
            reviews(**absent)


def test_what_the_hub_does_not_have_is_named(hub):
    mistakes = {
        "no such repository": {"hub": "us/others"},
        'no revision "v2"': {"revision": "v2"},
        "'de' not found.*'en', 'fr'": {"config": "de"},
        'no split "tset". Did you mean "test"': {"split": "tset"},
    }
    with hub():
        for message, source in mistakes.items():
            with pytest.raises(InputError, match=message):
                reviews(**source)


def test_only_the_split_that_is_asked_for_is_downloaded(hub, monkeypatch):
    monkeypatch.setattr(DatasetServer, "downloads", [])
    with hub():
        reviews()
    assert set(DatasetServer.downloads) == {"fr/test.parquet"}


def test_the_hub_s_own_conversion_keeps_its_configurations_apart(hub):
    with hub():
        french = reviews(revision="refs/convert/parquet").eval
        assert [row.texts[0] for row in french.examples] == ["fr test c", "other"]
        with pytest.raises(InputError, match=r"has the configurations .*en.*fr.*Name one"):
            reviews(revision="refs/convert/parquet", config=None)


def test_a_busy_hub_is_asked_again(hub, monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    with hub():
        monkeypatch.setattr(DatasetServer, "refusals", [503, 429])
        assert pairs(reviews().eval)[0] == ("fr test b", "good")
        monkeypatch.setattr(DatasetServer, "refusals", [429] * 5)
        with pytest.raises(HubError, match="answered 429"):
            fetch_file("us/reviews", "en/test.parquet", repo_type="dataset")
        DatasetServer.refusals.append(429)
        assert fetch_file("us/reviews", "en/test.parquet", repo_type="dataset").is_file()
    assert [wait for wait in waits if wait >= 1] == [1, 2, 1, 2, 4, 8, 1]
