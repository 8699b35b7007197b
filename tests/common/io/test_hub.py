"""The hub's own client, against a loopback server that answers as the hub does."""

import hashlib
import http.server
import io
import json
import threading
import urllib.parse

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from asr.pretrained.huggingface import is_huggingface
from common.io import hub
from common.io.errors import Refusal
from segmentation.pretrained.timm import read_backbone

NAME = "someone/model"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers, body = self.server.answer(self.path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Hub(http.server.HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.revisions = {}  # Each one's files, by name.
        self.requests = []
        self.failure = None  # A status and an error code, for every request.

    def answer(self, path):
        self.requests.append(path)
        if self.failure:
            return self.failure[0], {"X-Error-Code": self.failure[1]}, b""
        revision, _, name = path.removeprefix(f"/{NAME}/resolve/").partition("/")
        files = self.revisions.get(urllib.parse.unquote(revision))
        if files is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers = {"X-Repo-Commit": hashlib.sha1(repr(files).encode()).hexdigest()}
        if name not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        return 200, headers | {"ETag": hashlib.sha1(files[name]).hexdigest()}, files[name]


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def weights(value, name="weight"):
    return safetensors.numpy.save({name: np.array([value], np.float32)})


def test_a_model_with_only_pytorchs_file_is_read_and_then_needs_no_network(server):
    torch = pytest.importorskip("torch")
    saved = io.BytesIO()
    torch.save({"weight": torch.tensor([7.0])}, saved)
    server.revisions["main"] = {"pytorch_model.bin": saved.getvalue()}
    assert not hub.has_cached_weights(NAME)
    assert hub.read_weights(NAME) == {"weight": 7}
    server.requests.clear()
    assert hub.read_weights(NAME) == {"weight": 7}
    assert hub.has_cached_weights(NAME)
    assert server.requests == []


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3"])
def test_a_revision_has_its_own_files(server, revision):
    server.revisions["main"] = {"model.safetensors": weights(1), "config.json": b'{"size": 1}'}
    server.revisions[revision] = {"model.safetensors": weights(2), "config.json": b'{"size": 2}'}
    assert is_huggingface(f"{NAME}@{revision}")
    for source, expected in 2 * [(NAME, 1), (f"{NAME}@{revision}", 2)]:
        assert hub.read_weights(source) == {"weight": expected}
        assert hub.read_settings(source, "config.json") == {"size": expected}


def test_a_backbone_is_read_at_its_revision(server):
    server.revisions["blurred"] = {"config.json": b'{"architecture": "resnetblur50"}'}
    with pytest.raises(Refusal, match="resnetblur50"):
        read_backbone(f"{NAME}@blurred", "resnet50")


def test_weights_that_were_absent_are_found_once_they_are_there(server):
    server.revisions["main"] = {"config.json": b'{"size": 1}'}
    hub.read_settings(NAME, "config.json")
    with pytest.raises(Refusal, match="holds neither"):
        hub.read_weights(NAME)
    server.revisions["main"]["model.safetensors"] = weights(1)
    assert hub.read_weights(NAME) == {"weight": 1}

    server.failure = 503, ""  # The new commit's settings came with its weights.
    assert hub.read_settings(NAME, "config.json") == {"size": 1}


def test_an_absent_file_is_asked_for_once_more_and_stays_absent_in_an_outage(server):
    server.revisions["main"] = {"config.json": b"{}"}
    assert hub.read_settings(NAME, "vocab.json") == {}
    server.failure = 503, ""
    server.requests.clear()
    assert hub.read_settings(NAME, "vocab.json") == {}
    assert len(server.requests) == 1
    server.failure = None
    server.revisions["main"]["vocab.json"] = b'{"a": 0}'
    assert hub.read_settings(NAME, "vocab.json") == {"a": 0}


def test_a_cache_that_cannot_be_written_only_costs_a_download(server, tmp_path, monkeypatch):
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path / "keel"))
    (tmp_path / "hub").write_text("A file in the folder's place stops even root.")
    server.revisions["main"] = {"model.safetensors": weights(1)}
    assert hub.read_weights(NAME) == {"weight": 1}
    assert hub.has_cached_weights(NAME)


def test_shards_are_joined(server):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    server.revisions["main"] = {"model.safetensors.index.json": index, "1.safetensors": weights(1, "a")}
    with pytest.raises(Refusal, match=r"lacks 2\.safetensors"):
        hub.read_weights(NAME)
    server.revisions["main"]["2.safetensors"] = weights(2, "b")
    assert hub.read_weights(NAME) == {"a": 1, "b": 2}


def test_an_index_cannot_name_a_file_elsewhere(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(Refusal, match="names files beside it"):
        hub.read_weights(str(tmp_path))


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        ((401, "GatedRepo"), "Accept its terms.*HF_TOKEN"),
        ((403, "GatedRepo"), "Accept its terms.*HF_TOKEN"),
        ((401, "RepoNotFound"), "Check the path or name.*private"),
        ((404, "RevisionNotFound"), "no such revision"),
    ],
)
def test_each_denial_gets_its_own_advice(server, failure, advice):
    server.failure = failure
    with pytest.raises(Refusal, match=advice):
        hub.read_weights(NAME)


def test_a_machine_that_is_offline_is_told_to_fetch_first(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Refusal, match="run once with --dry_run"):
        hub.read_weights(NAME)
