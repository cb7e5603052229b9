"""Reading each kind of value that a setting can have.

A parser raises ValueError with the end of the sentence "NAME must be ...". None repeats the value,
which may be a secret.
"""

import ipaddress
import math
import os
import re
from collections.abc import Callable
from pathlib import Path

from app.addresses import web_address
from app.keys import OUR_FOLDER, why_not_a_key

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
EMBEDDED = "embedded"


def boolean(text: str) -> bool:
    if text.lower() in ("true", "1", "yes", "on"):
        return True
    if text.lower() in ("false", "0", "no", "off"):
        return False
    raise ValueError("true or false")


def integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,15}", text) and low <= int(text) <= high):
            raise ValueError(f"a whole number from {low} to {high}, in digits only")
        return int(text)

    return parse


def seconds(low: float, unit: str = "seconds") -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not (re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text) and float(text) >= low):
            raise ValueError(f"a number of {unit}, {low:g} or more, with no unit")
        return float(text)

    return parse


def days(text: str) -> float:
    if text.lower() == "forever":
        return math.inf
    if not (re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", text) and float(text) > 0):
        raise ValueError("a number of days above 0, with no unit, or forever")
    return float(text)


def list_of[T](parse: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    return lambda text: tuple(parse(part.strip()) for part in text.split(",") if part.strip())


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(" or ".join(choices))
        return text.lower()

    return parse


def key_prefix(text: str) -> str:
    folder = text.removesuffix("/")
    if why_not_a_key(folder):
        raise ValueError(f"folders in the store, other than {OUR_FOLDER}, such as docs,media/raw")
    return f"{folder}/"


def bucket(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,255}", text, re.ASCII):
        raise ValueError("the bucket's name alone, without s3:// or a folder")
    return text


def model_name(text: str) -> str:
    """A folder is made absolute, since the handler's process starts in another."""
    if os.path.isdir(folder := os.path.abspath(os.path.expanduser(text))):
        return folder
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", text):
        raise ValueError("a folder that exists, or a hub name such as openai/whisper-small")
    return text


def printable_name(text: str) -> str:
    if not text.isprintable() or len(text) > 200:
        raise ValueError("a name of at most 200 printable characters")
    return text


def absolute_path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def token(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("ASCII without spaces, such as the output of: openssl rand -hex 32")
    return text


def route_prefix(text: str) -> str:
    if not re.fullmatch(r"[\w/-]+", text, re.ASCII) or re.match(r"/?v1/?$", text):
        raise ValueError("a path such as api, other than v1")
    return f"/{text.strip('/')}".rstrip("/")


def php_binary(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([0-9]+\.[0-9]+) *= *(\S.*)", text)):
        raise ValueError("versions and programs: 8.2=/usr/bin/php8.2,8.3=/usr/bin/php8.3")
    return found[1], str(absolute_path(found[2])) if "/" in found[2] else found[2]


def network(text: str) -> Network:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ValueError(
            "IP addresses or ranges with commas between: 127.0.0.1,10.0.0.0/8"
        ) from None


def postgres_url(text: str) -> str:
    if not text.startswith(("postgres://", "postgresql://")):
        raise ValueError("a URL such as postgresql://user:password@host/database")
    return text


def database(text: str) -> str:
    return EMBEDDED if text.lower() == EMBEDDED else postgres_url(text)


def http_url(wanted: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        url = web_address(text)
        if not url or url.username or url.query or url.fragment:
            raise ValueError(wanted)
        return text.rstrip("/")

    return parse
