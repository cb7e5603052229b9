"""What `towline doctor` asks a database. It changes nothing."""

import asyncio
import secrets
from typing import NamedTuple

from app.queue.visit import Visit
from app.tasks import wait_for


class Health(NamedTuple):
    may_migrate: bool
    read_only: bool
    not_durable: list[str]  # The settings that are off.
    max_connections: int
    is_set_up: bool


async def health(db: Visit) -> Health:
    row = await db.fetchrow(
        """
        SELECT coalesce(
                   (SELECT pg_has_role(nspowner, 'USAGE') FROM pg_namespace
                    WHERE nspname = 'towline'),
                   has_database_privilege(current_database(), 'CREATE')),
               current_setting('transaction_read_only')::boolean,
               ARRAY(SELECT name FROM unnest('{fsync,synchronous_commit}'::text[]) name
                     WHERE current_setting(name) = 'off'),
               least(current_setting('max_connections')::integer,
                     (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = current_user),
                     (SELECT nullif(datconnlimit, -1) FROM pg_database
                      WHERE datname = current_database())),
               EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('towline', 'cluster'))
        """
    )
    assert row
    return Health(*row)


async def version_and_cluster(db: Visit) -> tuple[int, str]:
    row = await db.fetchrow(
        "SELECT (SELECT max(version) FROM towline.migrations), id::text FROM towline.cluster"
    )
    assert row
    return row[0], row[1]


async def notify_arrives(sender: Visit, listener: Visit, within_s: float) -> bool:
    """On a channel of its own, which no web hears."""
    channel, heard = f"towline_check_{secrets.token_hex(8)}", asyncio.Event()

    def hear(*_: object) -> None:
        heard.set()

    await listener.add_listener(channel, hear)
    try:
        await sender.execute("SELECT pg_notify($1, '')", channel)
        return await wait_for(heard, within_s)
    finally:
        await listener.remove_listener(channel, hear)
