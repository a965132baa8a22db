"""Serving the review page on loopback until the process is interrupted."""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError, RunError
from pcs_dask.review.web.app import create_app
from pcs_dask.review.web.retraining import Retrain, Retrainer
from pcs_dask.review.web.service import ReviewService
from pcs_dask.storage.run_directory import RunDirectory

LOOPBACK = "127.0.0.1"
SHUTDOWN_TIMEOUT_SECONDS = 3


def serve_page(
    directory: RunDirectory, port: int, session: Session, retrain: Retrain, announce_url: Callable[[str], None]
) -> None:
    """A `port` of 0 takes a free one."""
    service, token = ReviewService(directory, session), secrets.token_urlsafe(24)
    with _listen(port) as listener:
        with suppress(RunError):  # A run is rewriting the tags. The page shows that, and tries again.
            service.get_snapshot()
        threading.Thread(target=_list_images, args=[service], daemon=True).start()
        app = create_app(service, Retrainer(retrain, service.get_snapshot), token)
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        announce_url(f"http://{LOOPBACK}:{listener.getsockname()[1]}/{token}/")
        with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to stop, and every answer is on disk.
            uvicorn.Server(config).run([listener])


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on --port {port} ({error}). Choose another, or leave the option out."
        ) from None
    # asyncio sets this only on sockets of an explicit protocol. Without it, each response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _list_images(service: ReviewService) -> None:
    """List a large source while the user opens the page. The first request for an image reports any error."""
    with suppress(InputError, RunError, OSError):
        service.get_image_index()
