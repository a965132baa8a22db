"""A workaround for CPython issue 148594. It is also a Dask preload module: `--preload pcs_dask.engine.cluster.tls`.

A failed write on one TLS socket leaves an entry in OpenSSL's error queue, which belongs to the thread. The next read on
any healthy socket of that thread then fails with that error, so one dead worker would disconnect others.
"""

import ssl
from contextlib import suppress
from functools import cache

from tornado.iostream import SSLIOStream


def dask_setup(_server: object) -> None:
    install_error_queue_workaround()


@cache
def install_error_queue_workaround() -> None:
    """Clear the queue whenever a stream closes, which tornado does directly after any failure, on the same thread."""
    close_fd, spare_context = SSLIOStream.close_fd, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def close_fd_and_clear_queue(self: SSLIOStream) -> None:
        with suppress(ssl.SSLError):
            spare_context.set_ciphers("invalid")  # `ssl` clears the queue when this fails, and has no other way to.
        close_fd(self)

    SSLIOStream.close_fd = close_fd_and_clear_queue  # type: ignore[method-assign, assignment]
