"""A model's files, from a hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from engine.errors import SetupError
from engine.models.checkpoint import Checkpoint
from engine.models.files import fetch_description, fetch_weights
from tests.support.models import edit_weights
from twinpool import runtime
from twinpool.settings.declaration import Settings

MODEL, OLD, NEW = "some/model", "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """The server has `commits`, the folder of each, and `refs`. `described` overrides what its API says."""

    def do_HEAD(self):
        hub, path = self.server, self.path.partition("?")[0]
        kind, revision, *name = path.removeprefix("/api/models").removeprefix(f"/{MODEL}/").split("/")
        commit, body, error = hub.refs.get(revision, revision), b"", None
        folder = hub.commits.get(commit)
        if not folder:
            error = "RevisionNotFound"
        elif kind == "revision":
            body = json.dumps({"id": MODEL, "sha": hub.described or commit}).encode()
        elif kind == "tree":
            listing = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": commit}
                for file in folder.iterdir()
            ]
            body = json.dumps(listing).encode()
        elif folder.joinpath(*name).is_file():
            body = folder.joinpath(*name).read_bytes()
        else:
            error = "EntryNotFound"
        self.send_response(404 if error else 200)
        self.send_header(*(("X-Error-Code", error) if error else ("X-Repo-Commit", commit)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def retrain(folder):
    """One small tensor changes, and with it neither the file's size nor its header."""
    edit_weights(folder, lambda tensors: tensors | {"model.norm.weight": 2 * tensors["model.norm.weight"]})
    return folder


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {OLD: tiny_folder, NEW: retrain(shutil.copytree(tiny_folder, tmp_path / "new"))}
        server.refs, server.described = {"main": OLD, "v2": NEW}, None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()


@pytest.fixture(params=[False, True], ids=["one node", "a Ray cluster"])
def source_for_workers(request, monkeypatch):
    launcher = SimpleNamespace(nodes_may_change=request.param, close=lambda: None)
    monkeypatch.setattr(runtime, "_launcher", lambda *arguments: launcher)

    def start(**settings):
        with runtime.open_runtime(Settings(**settings)) as opened:
            return opened.controller.model

    return start


def loaded_by_a_worker(source):
    (file,) = files = fetch_weights(source.name, source.commit)
    source.check_weights(Checkpoint(files).weights_id())
    assert fetch_description(source.name, source.commit) == file.parent
    return file.read_bytes()


def test_files_come_from_the_commit_that_a_mirror_serves(hub):
    hub.described = "c" * 40
    (weights,) = fetch_weights(MODEL)
    assert weights.parent.name == OLD
    assert weights.read_bytes() == (hub.commits[OLD] / "model.safetensors").read_bytes()


def test_a_later_worker_loads_the_commit_of_the_start_after_main_has_moved(
    hub, source_for_workers, tmp_path, monkeypatch
):
    source = source_for_workers(model=MODEL)
    hub.refs["main"] = NEW
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another node"))
    assert fetch_description(MODEL).name == NEW
    assert loaded_by_a_worker(source) == (hub.commits[OLD] / "model.safetensors").read_bytes()


@pytest.mark.parametrize("revision", ["v2", NEW])
def test_revision_chooses_the_commit(hub, source_for_workers, revision):
    source = source_for_workers(model=MODEL, revision=revision)
    assert loaded_by_a_worker(source) == (hub.commits[NEW] / "model.safetensors").read_bytes()


def test_a_revision_that_was_downloaded_is_served_offline(hub, monkeypatch):
    online = fetch_description(MODEL, "v2"), fetch_weights(MODEL, "v2")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (fetch_description(MODEL, "v2"), fetch_weights(MODEL, "v2")) == online


def test_a_revision_that_cannot_be_honoured_is_refused(hub, tiny_folder):
    with pytest.raises(SetupError, match="has no branch, tag or commit 'v3'"):
        fetch_description(MODEL, "v3")
    with pytest.raises(SetupError, match="is a folder, and --revision"):
        fetch_description(str(tiny_folder), "v2")


def test_a_later_worker_refuses_a_folder_that_was_overwritten(source_for_workers, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    source = source_for_workers(model=str(folder))
    (folder / "model.safetensors").touch()  # A copy on another node has other times.
    loaded_by_a_worker(source)
    retrain(folder)
    with pytest.raises(SetupError, match="not those that the server started with"):
        loaded_by_a_worker(source)
