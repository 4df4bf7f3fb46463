"""Downloads from a mock Hub on localhost."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from nerfstudio_protect.errors import ModelLoadError
from nerfstudio_protect.utils.hub import fetch_clip, fetch_config, fetch_snapshot, fetch_weights

CONFIG = b'{"architecture": "resnet18"}'
FILE_HEADERS = {"X-Repo-Commit": "a" * 40, "ETag": '"0123"'}


class MockHubHandler(BaseHTTPRequestHandler):
    """Responds with the server's `status` and `headers`. With a `status` of None, it never responds."""

    def do_HEAD(self):
        self.server.request_count += "/resolve/" in self.path
        if self.server.status is None:
            self.server.stopped.wait()
            return
        self.send_response(self.server.status)
        for name, value in (self.server.headers | {"Content-Length": len(CONFIG)}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.status, server.headers, server.request_count, server.stopped = 200, FILE_HEADERS, 0, threading.Event()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in (settings | {"HF_HUB_ETAG_TIMEOUT": 1, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.stopped.set()
        server.shutdown()


@pytest.mark.parametrize("fetch", [fetch_weights, fetch_snapshot])
@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (429, {"Retry-After": 3600}, "rate limit is exceeded"),
        (401, {"X-Error-Code": "GatedRepo"}, "is gated; .* set HF_TOKEN"),
        (404, {"X-Error-Code": "RepoNotFound"}, "does not exist or is private"),
        (404, {"X-Error-Code": "EntryNotFound"}, "has no file"),
        (503, {}, "returned HTTP 503"),
        (None, {}, "Timeout.* raise HF_HUB_ETAG_TIMEOUT from 1 s"),
    ],
)
def test_failure_is_reported_after_one_request(mock_hub, fetch, status, headers, cause):
    mock_hub.status, mock_hub.headers = status, headers
    with pytest.raises(ModelLoadError, match=f"cannot download owner/model: .*{cause}"):
        fetch("owner/model")
    assert mock_hub.request_count == 1


def test_refused_connection_is_reported(mock_hub):
    mock_hub.shutdown()
    mock_hub.server_close()
    with pytest.raises(ModelLoadError, match=r"ConnectError.*check the connection"):
        fetch_weights("owner/model")


def test_cached_file_is_used_while_the_hub_fails(mock_hub):
    assert fetch_config("owner/model") == {"architecture": "resnet18"}
    mock_hub.status = 429
    assert fetch_config("owner/model") == {"architecture": "resnet18"}


def test_large_timeout_does_not_overflow(mock_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert fetch_config("owner/model") == {"architecture": "resnet18"}


def test_open_clip_reports_the_cause(mock_hub):
    mock_hub.status = 429
    with pytest.raises(ModelLoadError, match="rate limit is exceeded"):
        fetch_clip("ViT-B-32-quickgelu", "openai")
    assert mock_hub.request_count == 1


def test_open_clip_architecture_that_timm_lacks_is_rejected_before_any_request(mock_hub):
    with pytest.raises(ModelLoadError, match=r"needs the timm model vit_base_patch16_siglip_224, .* hf:NAME"):
        fetch_clip("ViT-B-16-SigLIP", "webli")
    assert mock_hub.request_count == 0
