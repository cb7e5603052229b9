"""Settings: read from the environment, then .env. A field's name in capitals is its variable."""

import dataclasses
import os
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from app import setting_values as kinds
from app.addresses import is_exposed
from app.env_file import check_inherited, read_env_file
from app.errors import StartupError
from app.limits import GIB, MIB, Limits
from app.setting_values import Network

DOTENV_VALUES: dict[str, str] = {}  # Those that `load_dotenv` has read.
_DEFAULT_LIMITS = Limits()
_PRIVATE_RANGES = "127.0.0.0/8,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,100.64.0.0/10,::1,fc00::/7"
_WEB_ADDRESS = "the web role's address, such as https://jobs.example.com"
_s3_url = kinds.http_url("the store's address, such as https://s3.example.com")


def load_dotenv(path: Path = Path(".env"), *, prefix: str = "") -> None:
    """Adds the file's values to the environment. Settings that start with `prefix` are checked."""
    checked = {name for name in _READ_BY_US if name.startswith(prefix)}
    values = read_env_file(path, checked)
    inherited = {name: value for name, value in os.environ.items() if values.get(name) != value}
    check_inherited(inherited, checked)
    DOTENV_VALUES.update(values)
    for name, value in values.items():
        if name not in os.environ or (name in _READ_BY_US and not os.environ[name].strip()):
            try:
                os.environ[name] = value
            except UnicodeError:
                problem = f"{name} has letters that this locale lacks; set LC_ALL=C.UTF-8"
                raise StartupError(f"{path}: {problem}") from None


def _cores() -> int:
    return os.process_cpu_count() or 1


def _user_state_dir() -> Path:
    usual = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/state"
    return kinds.absolute_path(os.environ.get("XDG_STATE_HOME") or usual) / "towline"


def _jobs_toml_if_present() -> tuple[Path, ...]:
    path = kinds.absolute_path("jobs.toml")
    return (path,) if path.exists() else ()


def _setting[T](
    parse: Callable[[str], T], *, missing: str = "", shared: bool = False, **options: Any
) -> Any:
    """A `shared` name is one that jobs' own programs may read too, so `pass_env` can list it."""
    return field(metadata={"parse": parse, "missing": missing, "shared": shared}, **options)


# No repr, which would show the secrets.
@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Settings:
    app_role: str = _setting(kinds.one_of("web", "worker"), default="web")
    app_jobs: tuple[Path, ...] = _setting(
        kinds.list_of(kinds.absolute_path), default_factory=_jobs_toml_if_present
    )
    state_dir: Path = _setting(kinds.absolute_path, default_factory=_user_state_dir)
    require_https: bool = _setting(kinds.boolean, default=True)
    log_format: str = _setting(kinds.one_of("text", "json"), shared=True, default="text")
    queue_worker_allowed_root: Path | None = _setting(kinds.absolute_path, default=None)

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
        kinds.database,
        missing='a postgresql:// URL, or to "embedded" (or try Towline with: towline dev)',
    )
    database_listen_url: str | None = _setting(kinds.postgres_url, default=None)
    host: str = _setting(str, default="127.0.0.1")
    port: int = _setting(kinds.integer(0, 65535), default=8000)
    api_token: str | None = _setting(kinds.token, default=None)
    admin_token: str | None = _setting(kinds.token, default=None)
    worker_token: str | None = _setting(kinds.token, default=None)
    trusted_proxies: tuple[Network, ...] = _setting(kinds.list_of(kinds.network), default=())
    tls_cert: Path | None = _setting(kinds.absolute_path, default=None)
    tls_key: Path | None = _setting(kinds.absolute_path, default=None)
    lease_seconds: float = _setting(kinds.seconds(0.5), default=60.0)
    web_job_concurrency: int = _setting(kinds.integer(1, 1000), default=8)
    max_payload_bytes: int = _setting(
        kinds.integer(1024, 256 * MIB), default=_DEFAULT_LIMITS.payload_bytes
    )
    max_json_depth: int = _setting(kinds.integer(1, 500), default=_DEFAULT_LIMITS.json_depth)
    max_batch_jobs: int = _setting(kinds.integer(1, 1_000_000), default=_DEFAULT_LIMITS.batch_jobs)
    max_batch_bytes: int = _setting(
        kinds.integer(1024, 512 * MIB), default=_DEFAULT_LIMITS.batch_bytes
    )
    max_file_bytes: int = _setting(kinds.integer(1, 4096 * GIB), default=_DEFAULT_LIMITS.file_bytes)
    retention_days: float = _setting(kinds.days, shared=True, default=14.0)
    retention_failed_days: float = _setting(kinds.days, default=90.0)
    filesystem_disk: str = _setting(kinds.one_of("local", "s3"), shared=True, default="local")
    storage_dir: Path | None = _setting(kinds.absolute_path, shared=True, default=None)
    storage_prefixes: tuple[str, ...] = _setting(kinds.list_of(kinds.key_prefix), default=())
    s3_bucket: str | None = _setting(kinds.bucket, shared=True, default=None)
    s3_endpoint_url: str | None = _setting(_s3_url, shared=True, default=None)
    s3_worker_endpoint_url: str | None = _setting(_s3_url, default=None)
    aws_access_key_id: str | None = _setting(str, shared=True, default=None)
    aws_secret_access_key: str | None = _setting(str, shared=True, default=None)
    aws_session_token: str | None = _setting(str, shared=True, default=None)
    aws_region: str | None = _setting(str, shared=True, default=None)
    queue_worker_token: str | None = _setting(kinds.token, default=None)
    queue_worker_queue: str | None = _setting(kinds.printable_name, default=None)
    queue_worker_require_https: bool | None = _setting(kinds.boolean, default=None)
    queue_worker_route_prefix: str = _setting(kinds.route_prefix, default="/api")
    queue_worker_dedup_window_hours: float = _setting(kinds.seconds(0, "hours"), default=24.0)
    queue_worker_max_timeout: int = _setting(kinds.integer(1, 10**8), default=86400)
    queue_worker_max_runs: int = _setting(kinds.integer(1, 10_000), default=1000)
    queue_worker_per_app_concurrency: int | None = _setting(kinds.integer(1, 10_000), default=None)
    queue_worker_allowed_ips: tuple[Network, ...] = _setting(
        kinds.list_of(kinds.network), default=kinds.list_of(kinds.network)(_PRIVATE_RANGES)
    )
    queue_worker_remote: bool = _setting(kinds.boolean, default=False)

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
    web_api_base: str = _setting(kinds.http_url(_WEB_ADDRESS), missing=_WEB_ADDRESS)
    worker_token: str = _setting(kinds.token, missing="the WORKER_TOKEN that the web role has")
    worker_concurrency: int = _setting(kinds.integer(1, 10_000), default_factory=_cores)
    worker_cores: int = _setting(kinds.integer(1, 10_000), shared=True, default_factory=_cores)
    worker_queues: tuple[str, ...] = _setting(kinds.list_of(kinds.printable_name), default=())
    worker_types: tuple[str, ...] = _setting(kinds.list_of(kinds.printable_name), default=())
    worker_name: str = _setting(kinds.printable_name, default_factory=socket.gethostname)
    worker_max_time: float = _setting(kinds.seconds(0), default=0.0)
    worker_grace_seconds: float = _setting(kinds.seconds(0), default=100.0)
    worker_spool_bytes: int = _setting(kinds.integer(1024, 10**15 - 1), default=10 * GIB)
    queue_worker_php_binaries: tuple[tuple[str, str], ...] = _setting(
        kinds.list_of(kinds.php_binary), default=()
    )
    whisper_model: str = _setting(kinds.model_name, shared=True, default="openai/whisper-small")

    def __post_init__(self) -> None:
        if self.require_https and is_exposed(self.web_api_base):
            raise StartupError(
                "WEB_API_BASE is plain http://, which would expose the token and the jobs; "
                "use https://, or set REQUIRE_HTTPS=false on a network that you trust"
            )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CommandSettings(Settings):
    towline_url: str | None = _setting(kinds.http_url(_WEB_ADDRESS), default=None)
    towline_token: str | None = _setting(kinds.token, default=None)
    towline_secret: str | None = _setting(kinds.token, default=None)


_FIELDS = (*dataclasses.fields(WebSettings), *dataclasses.fields(WorkerSettings))
SETTING_NAMES = frozenset(setting.name.upper() for setting in _FIELDS)
_READ_BY_US = SETTING_NAMES | {one.name.upper() for one in dataclasses.fields(CommandSettings)}
PRIVATE_NAMES = frozenset(one.name.upper() for one in _FIELDS if not one.metadata["shared"])
