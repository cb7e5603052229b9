"""Settings: read from the environment, then .env. A field's name in capitals is its variable."""

import dataclasses
import ipaddress
import math
import os
import re
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import SplitResult, urlsplit

from app.env_file import check_inherited, read_env_file
from app.errors import StartupError
from app.keys import OUR_FOLDER, why_not_a_key
from app.limits import GIB, MIB, Limits

T = TypeVar("T")
Network = ipaddress.IPv4Network | ipaddress.IPv6Network
EMBEDDED = "embedded"
DOTENV_VALUES: dict[str, str] = {}  # Those that `load_dotenv` has read.
_DEFAULT_LIMITS = Limits()
_PRIVATE_RANGES = "127.0.0.0/8,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,100.64.0.0/10,::1,fc00::/7"


def load_dotenv(path: Path = Path(".env"), *, prefix: str = "") -> None:
    """Adds the file's values to the environment. Settings that start with `prefix` are checked."""
    checked = {name for name in SETTING_NAMES if name.startswith(prefix)}
    values = read_env_file(path, checked)
    inherited = {name: value for name, value in os.environ.items() if values.get(name) != value}
    check_inherited(inherited, checked)
    DOTENV_VALUES.update(values)
    for name, value in values.items():
        if name not in os.environ or (name in SETTING_NAMES and not os.environ[name].strip()):
            try:
                os.environ[name] = value
            except UnicodeError:
                problem = f"{name} has letters that this locale lacks; set LC_ALL=C.UTF-8"
                raise StartupError(f"{path}: {problem}") from None


# Each parser raises ValueError with the end of the sentence "NAME must be ...". None repeats the
# value, which may be a secret.


def _boolean(text: str) -> bool:
    if text.lower() in ("true", "1", "yes", "on"):
        return True
    if text.lower() in ("false", "0", "no", "off"):
        return False
    raise ValueError("true or false")


def _integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,15}", text) and low <= int(text) <= high):
            raise ValueError(f"a whole number from {low} to {high}, in digits only")
        return int(text)

    return parse


def _seconds(low: float, unit: str = "seconds") -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not (re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text) and float(text) >= low):
            raise ValueError(f"a number of {unit}, {low:g} or more, with no unit")
        return float(text)

    return parse


def _days(text: str) -> float:
    if text.lower() == "forever":
        return math.inf
    if not (re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", text) and float(text) > 0):
        raise ValueError("a number of days above 0, with no unit, or forever")
    return float(text)


def _list_of(parse: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    return lambda text: tuple(parse(part.strip()) for part in text.split(",") if part.strip())


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(" or ".join(choices))
        return text.lower()

    return parse


def _prefix(text: str) -> str:
    folder = text.removesuffix("/")
    if why_not_a_key(folder):
        raise ValueError(f"folders in the store, other than {OUR_FOLDER}, such as docs,media/raw")
    return f"{folder}/"


def _bucket(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,255}", text, re.ASCII):
        raise ValueError("the bucket's name alone, without s3:// or a folder")
    return text


def _model(text: str) -> str:
    """A folder is made absolute, since the handler's process starts in another."""
    if os.path.isdir(folder := os.path.abspath(os.path.expanduser(text))):
        return folder
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", text):
        raise ValueError("a folder that exists, or a hub name such as openai/whisper-small")
    return text


def _name(text: str) -> str:
    if not text.isprintable() or len(text) > 200:
        raise ValueError("a name of at most 200 printable characters")
    return text


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def _token(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("ASCII without spaces, such as the output of: openssl rand -hex 32")
    return text


def _route_prefix(text: str) -> str:
    if not re.fullmatch(r"[\w/-]+", text, re.ASCII) or re.match(r"/?v1/?$", text):
        raise ValueError("a path such as api, other than v1")
    return f"/{text.strip('/')}".rstrip("/")


def _php_binary(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([0-9]+\.[0-9]+) *= *(\S.*)", text)):
        raise ValueError("versions and programs: 8.2=/usr/bin/php8.2,8.3=/usr/bin/php8.3")
    return found[1], str(_path(found[2])) if "/" in found[2] else found[2]


def _network(text: str) -> Network:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ValueError(
            "IP addresses or ranges with commas between: 127.0.0.1,10.0.0.0/8"
        ) from None


def _postgres_url(text: str) -> str:
    if not text.startswith(("postgres://", "postgresql://")):
        raise ValueError("a URL such as postgresql://user:password@host/database")
    return text


def _database(text: str) -> str:
    return EMBEDDED if text.lower() == EMBEDDED else _postgres_url(text)


def web_address(text: str) -> SplitResult | None:
    """The parts of an http:// or https:// URL. None for anything else."""
    try:
        url = urlsplit(text)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        return None
    return url if usable and " " not in text else None


def _http_url(wanted: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        url = web_address(text)
        if not url or url.username or url.query or url.fragment:
            raise ValueError(wanted)
        return text.rstrip("/")

    return parse


_WEB_ADDRESS = "the web role's address, such as https://jobs.example.com"
_s3_url = _http_url("the store's address, such as https://s3.example.com")


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_exposed(url: str) -> bool:
    """Whether what is sent to it would cross a network unencrypted."""
    return urlsplit(url).scheme != "https" and not is_loopback(url)


def _cores() -> int:
    usable = getattr(os, "sched_getaffinity", None)  # macOS has none.
    return len(usable(0)) if usable else os.cpu_count() or 1


def _user_state_dir() -> Path:
    usual = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/state"
    return _path(os.environ.get("XDG_STATE_HOME") or usual) / "towline"


def _jobs_toml_if_present() -> tuple[Path, ...]:
    path = _path("jobs.toml")
    return (path,) if path.exists() else ()


def _setting(
    parse: Callable[[str], T], *, missing: str = "", shared: bool = False, **options: Any
) -> Any:
    """A `shared` name is one that jobs' own programs may read too, so `pass_env` can list it."""
    return field(metadata={"parse": parse, "missing": missing, "shared": shared}, **options)


# No repr, which would show the secrets.
@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Settings:
    app_role: str = _setting(_one_of("web", "worker"), default="web")
    app_jobs: tuple[Path, ...] = _setting(_list_of(_path), default_factory=_jobs_toml_if_present)
    state_dir: Path = _setting(_path, default_factory=_user_state_dir)
    require_https: bool = _setting(_boolean, default=True)
    log_format: str = _setting(_one_of("text", "json"), shared=True, default="text")
    queue_worker_allowed_root: Path | None = _setting(_path, default=None)

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> Self:
        """An empty value counts as unset. All mistakes are reported together."""
        values, mistakes = {}, []
        for setting in dataclasses.fields(cls):
            name = setting.name.upper()
            if text := environment.get(name, "").strip():
                try:
                    values[setting.name] = setting.metadata["parse"](text)
                except ValueError as error:
                    mistakes.append(f"{name} must be {error}")
            elif fix := setting.metadata["missing"]:
                mistakes.append(f"{name} is not set; set it to {fix}")
        if mistakes:
            raise StartupError("\n".join(mistakes))
        return cls(**values)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class WebSettings(Settings):
    database_url: str = _setting(
        _database,
        missing='a postgresql:// URL, or to "embedded" (or try Towline with: towline dev)',
    )
    database_listen_url: str | None = _setting(_postgres_url, default=None)
    host: str = _setting(str, default="127.0.0.1")
    port: int = _setting(_integer(0, 65535), default=8000)
    api_token: str | None = _setting(_token, default=None)
    admin_token: str | None = _setting(_token, default=None)
    worker_token: str | None = _setting(_token, default=None)
    trusted_proxies: tuple[Network, ...] = _setting(_list_of(_network), default=())
    tls_cert: Path | None = _setting(_path, default=None)
    tls_key: Path | None = _setting(_path, default=None)
    lease_seconds: float = _setting(_seconds(0.5), default=60.0)
    web_job_concurrency: int = _setting(_integer(1, 1000), default=8)
    max_payload_bytes: int = _setting(
        _integer(1024, 256 * MIB), default=_DEFAULT_LIMITS.payload_bytes
    )
    max_json_depth: int = _setting(_integer(1, 500), default=_DEFAULT_LIMITS.json_depth)
    max_batch_jobs: int = _setting(_integer(1, 1_000_000), default=_DEFAULT_LIMITS.batch_jobs)
    max_batch_bytes: int = _setting(_integer(1024, 512 * MIB), default=_DEFAULT_LIMITS.batch_bytes)
    max_file_bytes: int = _setting(_integer(1, 4096 * GIB), default=_DEFAULT_LIMITS.file_bytes)
    retention_days: float = _setting(_days, shared=True, default=14.0)
    retention_failed_days: float = _setting(_days, default=90.0)
    filesystem_disk: str = _setting(_one_of("local", "s3"), shared=True, default="local")
    storage_dir: Path | None = _setting(_path, shared=True, default=None)
    storage_prefixes: tuple[str, ...] = _setting(_list_of(_prefix), default=())
    s3_bucket: str | None = _setting(_bucket, shared=True, default=None)
    s3_endpoint_url: str | None = _setting(_s3_url, shared=True, default=None)
    s3_worker_endpoint_url: str | None = _setting(_s3_url, default=None)
    aws_access_key_id: str | None = _setting(str, shared=True, default=None)
    aws_secret_access_key: str | None = _setting(str, shared=True, default=None)
    aws_session_token: str | None = _setting(str, shared=True, default=None)
    aws_region: str | None = _setting(str, shared=True, default=None)
    queue_worker_token: str | None = _setting(_token, default=None)
    queue_worker_queue: str | None = _setting(_name, default=None)
    queue_worker_require_https: bool | None = _setting(_boolean, default=None)
    queue_worker_route_prefix: str = _setting(_route_prefix, default="/api")
    queue_worker_dedup_window_hours: float = _setting(_seconds(0, "hours"), default=24.0)
    queue_worker_max_timeout: int = _setting(_integer(1, 10**8), default=86400)
    queue_worker_max_runs: int = _setting(_integer(1, 10_000), default=1000)
    queue_worker_per_app_concurrency: int | None = _setting(_integer(1, 10_000), default=None)
    queue_worker_allowed_ips: tuple[Network, ...] = _setting(
        _list_of(_network), default=_list_of(_network)(_PRIVATE_RANGES)
    )
    queue_worker_remote: bool = _setting(_boolean, default=False)

    def __post_init__(self) -> None:
        given = self.api_token, self.admin_token, self.worker_token, self.queue_worker_token
        tokens = [token for token in given if token]
        if len(set(tokens)) < len(tokens):
            raise StartupError(
                "API_TOKEN, ADMIN_TOKEN, WORKER_TOKEN and QUEUE_WORKER_TOKEN must differ; "
                "make each with: openssl rand -hex 32"
            )
        if self.tls_key and not self.tls_cert:
            raise StartupError("TLS_KEY is set without TLS_CERT; set both, or neither")
        if self.filesystem_disk == "s3":
            self._check_s3()

    def _check_s3(self) -> None:
        if not self.s3_bucket:
            raise StartupError("S3_BUCKET is not set; FILESYSTEM_DISK=s3 needs the bucket's name")
        if bool(self.aws_access_key_id) != bool(self.aws_secret_access_key):
            raise StartupError("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither")
        url = self.s3_worker_endpoint_url or self.s3_endpoint_url
        if self.require_https and url and is_exposed(url):
            raise StartupError(
                "workers would reach the bucket by plain http://, which would expose the files; "
                "set S3_WORKER_ENDPOINT_URL to its https:// address, or set REQUIRE_HTTPS=false"
            )

    @property
    def limits(self) -> Limits:
        return Limits(
            self.max_payload_bytes,
            self.max_json_depth,
            self.max_batch_jobs,
            self.max_batch_bytes,
            self.max_file_bytes,
        )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class WorkerSettings(Settings):
    web_api_base: str = _setting(_http_url(_WEB_ADDRESS), missing=_WEB_ADDRESS)
    worker_token: str = _setting(_token, missing="the WORKER_TOKEN that the web role has")
    worker_concurrency: int = _setting(_integer(1, 10_000), default_factory=_cores)
    worker_cores: int = _setting(_integer(1, 10_000), shared=True, default_factory=_cores)
    worker_queues: tuple[str, ...] = _setting(_list_of(_name), default=())
    worker_types: tuple[str, ...] = _setting(_list_of(_name), default=())
    worker_name: str = _setting(_name, default_factory=socket.gethostname)
    worker_max_time: float = _setting(_seconds(0), default=0.0)
    worker_grace_seconds: float = _setting(_seconds(0), default=100.0)
    worker_spool_bytes: int = _setting(_integer(1024, 10**15 - 1), default=10 * GIB)
    queue_worker_php_binaries: tuple[tuple[str, str], ...] = _setting(
        _list_of(_php_binary), default=()
    )
    whisper_model: str = _setting(_model, shared=True, default="openai/whisper-small")

    def __post_init__(self) -> None:
        if self.require_https and is_exposed(self.web_api_base):
            raise StartupError(
                "WEB_API_BASE is plain http://, which would expose the token and the jobs; "
                "use https://, or set REQUIRE_HTTPS=false on a network that you trust"
            )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CommandSettings(Settings):
    towline_url: str | None = _setting(_http_url(_WEB_ADDRESS), default=None)
    towline_token: str | None = _setting(_token, default=None)
    towline_secret: str | None = _setting(_token, default=None)


_FIELDS = (*dataclasses.fields(WebSettings), *dataclasses.fields(WorkerSettings))
SETTING_NAMES = frozenset(setting.name.upper() for setting in _FIELDS)
PRIVATE_NAMES = frozenset(one.name.upper() for one in _FIELDS if not one.metadata["shared"])
