"""Where files are kept: a folder or a bucket, behind the interface in store.py."""

import contextlib

from app.settings import WebSettings
from app.storage.local import LocalStore
from app.storage.store import Store


def open_store(settings: WebSettings) -> contextlib.AbstractAsyncContextManager[Store]:
    if settings.filesystem_disk == "s3":
        from app.storage.s3 import open_bucket  # Only here: its library takes 25 MB.

        return open_bucket(settings)
    return contextlib.nullcontext(LocalStore(settings.storage_dir or settings.state_dir / "files"))
