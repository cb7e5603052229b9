"""The web's socket, and its certificate."""

import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from app.errors import StartupError
from app.settings import WebSettings

# A client that speaks broken HTTP gets a 400. It should not also get a traceback in our log.
_http_log = logging.getLogger("towline.http")
_BROKEN = (HttpProcessingError, web.RequestPayloadError)
_http_log.addFilter(lambda one: not (one.exc_info and isinstance(one.exc_info[1], _BROKEN)))


@contextlib.asynccontextmanager
async def listening(
    application: web.Application,
    settings: WebSettings,
    tls: ssl.SSLContext | None,
    finish_requests: Callable[[], Awaitable[None]],
) -> AsyncIterator[str]:
    runner = web.AppRunner(
        application,
        max_line_size=16_384,  # For the longest file name, percent-encoded.
        access_log=None,
        logger=_http_log,
        shutdown_timeout=1,
    )
    await runner.setup()
    try:
        site = web.TCPSite(runner, settings.host, settings.port, ssl_context=tls, backlog=2048)
        try:
            await site.start()
        except (OSError, UnicodeError) as error:
            raise StartupError(
                f"cannot listen on {settings.host}:{settings.port} ({error}); "
                "set another PORT or HOST"
            ) from None
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        yield f"{'https' if tls else 'http'}://{host}:{runner.addresses[0][1]}"
    finally:
        for started in runner.sites:
            await started.stop()
        await finish_requests()
        await runner.cleanup()


def tls_context(settings: WebSettings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise StartupError(
            f"TLS_CERT and TLS_KEY could not be loaded ({error}); "
            "give the paths of a PEM certificate chain and its unencrypted key"
        ) from None
    return context
