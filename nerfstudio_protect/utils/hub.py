"""Pretrained weights from the Hugging Face Hub, or from a directory with the layout of a Hub repository."""

import functools
import json
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.utils import tqdm
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nerfstudio_protect.errors import ModelLoadError

MAX_TIMEOUT_SECONDS = 300
"""Upper bound on HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT. Much larger values overflow the socket timeout."""
SNAPSHOT_PATTERNS = ["*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"]
"""The configuration, tokenizer and weights of a transformers model. Code and pickles are never downloaded."""


class _DelayedProgressBar(tqdm):
    """Appears after two seconds, so that loading a cached snapshot prints nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2})


def fetch_file(source: str | Path, filename: str) -> Path:
    """Return the local path of `filename` in `source`, which is a directory (Path) or a Hub repository (str).

    Raises:
        ModelLoadError: The file is not cached and cannot be downloaded, or the directory does not contain it.
    """
    if isinstance(source, str):
        return _download_file(source, filename, functools.partial(hf_hub_download, source, filename))
    if not (source / filename).is_file():
        raise ModelLoadError(f"the directory {source} has no file {filename}")
    return source / filename


def fetch_config(source: str | Path) -> dict:
    """Return the content of config.json of `source`, which is a directory (Path) or a Hub repository (str).

    Raises:
        ModelLoadError: The file is unavailable or is not a JSON object.
    """
    path = fetch_file(source, "config.json")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelLoadError(f"{path} is not a JSON object: {error}") from error


def fetch_snapshot(repository: str) -> Path:
    """Return a local directory with the files of `repository` that match `SNAPSHOT_PATTERNS`.

    Raises:
        ModelLoadError: The files are not cached and cannot be downloaded.
    """
    download = functools.partial(
        snapshot_download, repository, allow_patterns=SNAPSHOT_PATTERNS, tqdm_class=_DelayedProgressBar
    )
    return _download_file(repository, "config.json", download)


def fetch_weights(source: str | Path) -> dict[str, Tensor]:
    """Return the state dict in model.safetensors of `source`, which is a directory (Path) or a Hub repository (str).

    Raises:
        ModelLoadError: The file is unavailable or corrupt.
    """
    path = fetch_file(source, "model.safetensors")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise ModelLoadError(f"{path} is not a valid safetensors file: {error}") from error


def fetch_clip(architecture: str, weights: str) -> Any:
    """Return the open_clip model `architecture` with `weights`, which is a pretrained tag or a file path.

    Raises:
        ModelLoadError: The weights are unavailable, or the installed timm cannot build `architecture`.
    """
    import open_clip
    import timm

    backbone = open_clip.get_model_config(architecture)["vision_cfg"].get("timm_model_name")
    if backbone and not timm.is_model(backbone):
        raise ModelLoadError(
            f"the open_clip architecture {architecture} needs the timm model {backbone}, which timm {timm.__version__} "
            "(pinned by nerfstudio) lacks; name a transformers version of it as hf:NAME"
        )
    repository, _, filename = open_clip.get_pretrained_cfg(architecture, weights).get("hf_hub", "").rpartition("/")
    try:
        if repository:  # open_clip's own download retries without a time limit and hides the cause of a failure.
            fetch_file(repository, filename or "open_clip_model.safetensors")
    except ModelLoadError as error:
        if not isinstance(error.__cause__, errors.RemoteEntryNotFoundError):
            raise
    try:
        return open_clip.create_model(architecture, pretrained=weights, require_pretrained=True).eval()
    except Exception as error:  # open_clip, timm and torch raise many types for unsupported options and invalid files.
        raise ModelLoadError(f"cannot load the open_clip model {architecture}/{weights}: {error!s:.200}") from error


def _download_file(repository: str, filename: str, download: Callable[..., Any]) -> Path:
    """Call `download` if one HEAD request for `filename` succeeds, and use the cache otherwise.

    `download` alone would retry an unreachable or rate-limited Hub for minutes or hours.
    """
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
    try:
        get_hf_file_metadata(hf_hub_url(repository, filename), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(download())
    except Exception as error:  # The transport's exception types differ between releases of huggingface_hub.
        try:
            return Path(download(local_files_only=True))
        except (errors.LocalEntryNotFoundError, errors.HFValidationError):
            raise ModelLoadError(f"cannot download {repository}: {_format_cause(error, filename)}") from error


def _format_cause(error: Exception, filename: str) -> str:
    match error:
        case errors.GatedRepoError():
            return "the repository is gated; request access on its Hub page and set HF_TOKEN"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "the repository does not exist or is private; check the name, or set HF_TOKEN"
        case errors.RemoteEntryNotFoundError():
            return f"the repository has no file {filename}"
        case errors.HfHubHTTPError() if error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            return "the Hub's rate limit is exceeded (HTTP 429); retry later, or set HF_TOKEN"
        case errors.HfHubHTTPError():
            return f"{constants.ENDPOINT} returned HTTP {error.response.status_code}"
        case errors.OfflineModeIsEnabled():
            return "the repository is not cached, and HF_HUB_OFFLINE is set"
    return (
        f"the request to {constants.ENDPOINT} failed ({type(error).__name__}: {error!s:.100}); check the connection, "
        f"or raise HF_HUB_ETAG_TIMEOUT from {constants.HF_HUB_ETAG_TIMEOUT} s"
    )
