"""Posting to the hub as a Laravel app does."""

import json
import uuid

import pytest
from rig import laravel
from support import http

needs_laravel = pytest.mark.skipif(not laravel.IS_INSTALLED, reason="Laravel is not installed")


def bare_app(path):
    """Enough of an app for the hub to accept its jobs."""
    path.mkdir(parents=True)
    (path / "artisan").touch()
    return path


def body(app, inner=None, **fields):
    payload = {"uuid": str(uuid.uuid4()), "displayName": "App\\Jobs\\Plain", **(inner or {})}
    given = {"slug": app.name, "path": str(app), "queue": "default", "delay": 0}
    return given | {"payload": json.dumps(payload)} | fields


def post(url, content, token=laravel.TOKEN, path="/api/jobs", method="POST", headers=()):
    headers = {"X-Laravel-Queue-Token": token, **dict(headers)} if token else dict(headers)
    return http(url, method, path, content, token="", headers=headers, allow_redirects=False)


async def newest(client, **filters):
    return await client.get((await client.jobs(**filters)).jobs[0].id)


async def ended(client, **filters):
    return await client.wait((await newest(client, **filters)).id, timeout=30)
