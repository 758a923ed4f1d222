"""Any Hub data set, through the real `datasets` library against a stand-in server on loopback."""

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

from curlora.errors import InputError
from tests.data.helpers import pairs, read_task

OLD, NEW = "a" * 40, "b" * 40
COMMITS = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}
LANGUAGES, SPLITS = ("en", "fr"), ("train", "test")


def files_at(commit):
    features = [
        {"name": "text", "dtype": "string"},
        {"name": "label", "dtype": {"class_label": {"names": {"0": "bad", "1": "good"}}}},
    ]
    card = {
        "configs": [{"config_name": it, "data_dir": it} for it in LANGUAGES],
        "dataset_info": [{"config_name": it, "features": features} for it in LANGUAGES],
    }
    files = {"README.md": f"---\n{json.dumps(card)}\n---\n".encode()}
    for language in LANGUAGES:
        for split in SPLITS:
            texts, body = [f"{language} {split} {commit[0]}", "other"], io.BytesIO()
            pq.write_table(pa.table({"text": texts, "label": [1, 0]}), body)
            files[f"{language}/{split}.parquet"] = body.getvalue()
    return files


def answer(path, asked):
    """The Hub's error code or the body, and the commit."""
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
    }.get(kind, {"id": "us/reviews", "sha": commit})
    if kind == "tree":
        listing = [it for it in listing if it["path"].startswith(f"{name}/" if name else "")]
    return json.dumps(listing).encode(), commit


class StandIn(BaseHTTPRequestHandler):
    def do_HEAD(self):
        url = urlsplit(self.path)
        posted = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        body, commit = answer(unquote(url.path), unquote(posted or url.query))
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
    """Serves within a `with`. Outside it, the Hub's address is a port that refuses."""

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
        with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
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
