"""Which web a command talks to, and with which token. A token goes only to its own web."""

import hashlib
import re
import ssl
from collections.abc import Mapping
from pathlib import Path

import aiohttp
import msgspec

from app.client import Client
from app.dev_file import running_dev
from app.errors import StartupError
from app.settings import DOTENV_VALUES, CommandSettings, WebSettings

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


class LocalWeb(msgspec.Struct):
    url: str
    api_token: str | None
    admin_token: str | None
    certificate: str | None = None


def find_web(environment: Mapping[str, str], *, admin: bool = False) -> Client:
    settings = CommandSettings.read(environment)
    url, token = settings.towline_url, settings.towline_token
    if url and token:
        _check_pair(url, token)
        return Client(url, token)
    local = _local_web(environment, settings.state_dir)
    if url and not (local and url == local.url):
        raise StartupError(f"TOWLINE_TOKEN is not set; set it to a token of the web at {url}")
    if local is None:
        raise StartupError(
            "no web was found; set TOWLINE_URL and TOWLINE_TOKEN, or run this in the folder "
            "that has the web's .env, or start `towline dev`"
        )
    token = token or (local.admin_token if admin else local.api_token or local.admin_token)
    if not token:
        name = "ADMIN_TOKEN" if admin else "API_TOKEN"
        raise StartupError(f"{name} is not set; set it for the web, and restart the web")
    if local.certificate:
        return Client(local.url, token, ssl=_pinned(Path(local.certificate)))
    # The request never leaves this host, which is as good as what the proxy here vouches for.
    return Client(local.url, token, headers={"X-Forwarded-Proto": "https"})


def _check_pair(url: str, token: str) -> None:
    its_url = DOTENV_VALUES.get("TOWLINE_URL", "").strip().rstrip("/")
    if token == DOTENV_VALUES.get("TOWLINE_TOKEN", "").strip() and its_url not in ("", url):
        raise StartupError(
            f"the TOWLINE_TOKEN in .env is for {its_url}; set one for {url} too, "
            "or run this in another folder"
        )


def _local_web(environment: Mapping[str, str], state_dir: Path) -> LocalWeb | None:
    dev = running_dev(state_dir)
    # An app's own .env may have a DATABASE_URL too, but hardly with one of our tokens.
    has_token = environment.get("API_TOKEN") or environment.get("ADMIN_TOKEN")
    is_webs = environment.get("DATABASE_URL") and has_token
    if dev and (dev.is_here or not is_webs):
        return LocalWeb(dev.url, dev.settings["API_TOKEN"], dev.settings["ADMIN_TOKEN"])
    if not is_webs:
        return None
    web = WebSettings.read(environment)
    host = _ANY_ADDRESS.get(web.host, web.host)
    address = f"[{host}]:{web.port}" if ":" in host else f"{host}:{web.port}"
    found = LocalWeb(f"http://{address}", web.api_token, web.admin_token)
    if web.tls_cert:
        found.url, found.certificate = f"https://{address}", str(web.tls_cert)
    return found


def _pinned(certificate: Path) -> aiohttp.Fingerprint:
    """The certificate is for the web's public name, so a check of the name would fail here."""
    try:
        pem = _CERTIFICATE.findall(certificate.read_text(errors="replace"))[0]
        return aiohttp.Fingerprint(hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem)).digest())
    except OSError, IndexError, ValueError:
        raise StartupError(
            "TLS_CERT could not be read; run this as the web's user, "
            "or set TOWLINE_URL and TOWLINE_TOKEN"
        ) from None
