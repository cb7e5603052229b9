"""The database that a command works on, whether or not its web is running."""

import os
from contextlib import AbstractAsyncContextManager

from app.dev_file import beside_dev
from app.env_file import refuse_root_in_anothers_folder
from app.queue.visit import database_url
from app.settings import WebSettings

_NEEDED = ("DATABASE_URL", "DATABASE_LISTEN_URL", "STATE_DIR")  # The rest may be an app's own.


def find_database(*, create: bool = False) -> AbstractAsyncContextManager[str]:
    """Gives its URL. `create` makes an embedded one, if there is none yet."""
    refuse_root_in_anothers_folder()
    environment = beside_dev({name: os.environ.get(name, "") for name in _NEEDED})
    return database_url(WebSettings.read(environment), create=create)
