"""From a hub name or a folder to a loaded Whisper model. Needs the extra `transcribe`."""

import errno
import fcntl
import functools
import hashlib
import logging
import os
import shutil
from pathlib import Path

from faster_whisper import WhisperModel
from huggingface_hub import constants, snapshot_download

from app.jobs import JobError
from app.jobs.whisper_weights import WEIGHTS, convert, weight_files

log = logging.getLogger(__name__)
logging.getLogger("faster_whisper").setLevel(logging.WARNING)  # Else a line for each sentence.
_ENGINE_WEIGHTS = "model.bin"
_MAX_THREADS = 8
_LONGEST_WAIT_S = 86400


@functools.cache
def load(name: str, cores: int) -> WhisperModel:
    """A failure is the worker's and not the job's, so it is never fatal."""
    try:
        model = WhisperModel(
            str(engine_folder(name)),
            device="cpu",
            compute_type="int8",
            # Fixed when the model is loaded, so it cannot follow a job's share of the cores.
            cpu_threads=min(cores, _MAX_THREADS),
        )
    except Exception as error:
        if isinstance(error, JobError) or getattr(error, "errno", None) == errno.ENOSPC:
            raise
        raise JobError(
            "the worker could not fetch or load its Whisper model; check WHISPER_MODEL there, "
            "and its link to the model hub"
        ) from error
    log.info("loaded the Whisper model %s", name)
    return model


def engine_folder(name: str) -> Path:
    """The model in CTranslate2's format. Once it is in the cache, the hub is never asked again."""
    given = Path(name)
    is_folder = given.is_absolute()
    if is_folder and (given / _ENGINE_WEIGHTS).exists():
        return _checked(given)
    # Weights that are replaced in a folder are converted again.
    versions = [file.stat().st_mtime_ns for file in weight_files(given)] if is_folder else []
    key = hashlib.sha256(repr((name, versions)).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "towline/whisper"
    cache.mkdir(parents=True, exist_ok=True)
    ready = cache / f"{given.name}-{key}"
    download, partial = Path(f"{ready}.download"), Path(f"{ready}.partial")
    with open(f"{ready}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another worker may be doing the same.
        if ready.exists():
            return ready
        if not is_folder:
            fetch(name, download)
        original = _checked(given if is_folder else download)
        if (original / _ENGINE_WEIGHTS).exists():
            download.rename(ready)
        else:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            convert(original, partial)
            partial.rename(ready)
            shutil.rmtree(download, ignore_errors=True)
    return ready


def fetch(name: str, folder: Path) -> None:
    # Behind a mirror these are often set to years, which overflows the HTTP client's poll.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_WAIT_S)
    wanted = ["*.json", "vocabulary.txt", _ENGINE_WEIGHTS, *WEIGHTS]
    snapshot_download(name, local_dir=folder, allow_patterns=wanted)


def _checked(folder: Path) -> Path:
    has_weights = (folder / _ENGINE_WEIGHTS).exists() or weight_files(folder)
    if not (has_weights and all((folder / f"{n}.json").exists() for n in ("config", "tokenizer"))):
        raise JobError(
            "the worker's WHISPER_MODEL must name a Whisper model with config.json, "
            "tokenizer.json, and model.safetensors or model.bin"
        )
    return folder
