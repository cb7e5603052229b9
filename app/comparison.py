"""Two databases side by side, and the second one's store, for `towline compare`."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from app.env_file import read_env_file
from app.errors import StartupError
from app.queue import census
from app.queue.visit import Visit, database_url, visiting
from app.settings import SETTING_NAMES, WebSettings
from app.storage import open_store
from app.storage.audit import Audit, audit
from app.storage.store import StoreUnavailable


class Row(Struct):
    name: str
    old: int | None  # None if that database has no such table.
    new: int | None


class Comparison(Struct):
    same: bool
    tables: list[Row]
    files: Audit | None  # None if the new side is a URL, which names no store.


class _Side(NamedTuple):
    db: Visit
    settings: WebSettings | None


async def compare(old: str | None, new: str, *, checksums: bool) -> Comparison:
    """Each side is a Postgres URL, or the path of a web's .env."""
    tables, files = [], None
    if old is not None:
        async with _opened(old, "OLD") as side:
            identity, before = await census.identity(side.db), await census.counts(side.db)
    async with _opened(new, "NEW") as side:
        if old is not None:
            if old == new or identity == await census.identity(side.db):
                raise StartupError("it is the same database as OLD; check both")
            after = await census.counts(side.db)
            if not before and not after:
                raise StartupError("it has no table, and neither has OLD; check both")
            tables = [Row(one, before.get(one), after.get(one)) for one in sorted(before | after)]
        if side.settings and await census.has_towline(side.db):
            async with open_store(side.settings) as store:
                files = await audit(store, census.wanted_files(side.db), checksums=checksums)
        elif old is None:
            raise StartupError("it has no files to check; give the .env of a web that has run")
    same = all(row.old == row.new for row in tables) and not (files and files.faults)
    return Comparison(same, tables, files)


@contextlib.asynccontextmanager
async def _opened(given: str, label: str) -> AsyncIterator[_Side]:
    try:
        if given.startswith(("postgres://", "postgresql://")):
            async with visiting(given) as db:
                yield _Side(db, None)
        else:
            settings = _settings_in(Path(given))
            async with database_url(settings) as url, visiting(url) as db:
                yield _Side(db, settings)
    except (StartupError, StoreUnavailable) as error:
        raise StartupError(f"{label}: {error}") from None


def _settings_in(file: Path) -> WebSettings:
    """From that file alone: the environment would make both sides the same."""
    if not file.is_file():  # It is not repeated, as it may be a URL with a password.
        raise StartupError("there is no such file; give a web's .env, or a postgresql:// URL")
    values = read_env_file(file, SETTING_NAMES)
    with contextlib.chdir(file.parent):
        return WebSettings.read(values)
