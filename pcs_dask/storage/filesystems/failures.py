"""Translation of the storage libraries' exceptions into FileNotFoundError or StorageError."""

import errno
from collections.abc import Callable
from http import HTTPStatus

from pcs_dask.errors import InputError, StorageError, iterate_causes
from pcs_dask.storage.filesystems.base import ABSENT

TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
TRANSIENT_TYPE_WORDS = (
    *("Connect", "Timeout", "Payload", "Incomplete", "Streaming", "HTTPClientError"),
    *("ServiceRequest", "ServiceResponse", "TransportError", "FileExpired"),
)
"""Parts of the names that aiohttp, botocore, httpx and the Azure SDK give to network errors. They are optional
dependencies, so their classes cannot be imported."""


def call_storage[T](action: str, url: str, request: Callable[[], T]) -> T:
    """Return the result of `request`. `action` is the verb for the error message; only a write cannot be a 404."""
    failure: Exception
    try:
        return request()
    except InputError, StorageError, MemoryError:
        raise
    except Exception as error:
        if action != "write" and _is_not_found(error):
            failure = FileNotFoundError(errno.ENOENT, "No such file or directory", url)
        else:
            failure = _make_storage_error(action, url, error)
    raise failure  # Outside the handler: Dask pickles an exception's context, and aiohttp's cannot be pickled.


def _is_not_found(error: Exception) -> bool:
    """fsspec's HTTP file system raises FileNotFoundError for any failure, with the real one as its cause."""
    if (status := _find_http_status(error)) is not None:
        return status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
    return isinstance(error, (*ABSENT, IsADirectoryError)) and not _is_network_failure(error)


def _make_storage_error(action: str, url: str, error: Exception) -> StorageError:
    if isinstance(error, ValueError) and "range requests" in str(error):
        return StorageError(f"cannot {action} {url}: the server does not support range requests. Download the file.")
    status = _find_http_status(error)
    transient = status in TRANSIENT_STATUSES if status else _is_network_failure(error)
    if transient:
        remedy = "Repeat the command once the service is available; it resumes."
    elif status in (400, 401, 403):  # S3 answers 400 to an expired token.
        remedy = "Check that the credentials have not expired, and that they permit this request and listing."
    else:
        remedy = "Check the URL, the endpoint and the credentials."
    return StorageError(f"cannot {action} {url}: {_describe_cause(error, status)}. {remedy}", transient)


def _describe_cause(error: Exception, status: int | None) -> str:
    if status is None:
        cause = error.__cause__ if isinstance(error, ABSENT) and error.__cause__ else error
        return f"{type(cause).__name__}: {cause}".rstrip(": .")
    # The text of an HTTP error is omitted, since it can contain the signed URL of a redirect.
    description = f"HTTP {status} {HTTPStatus(status).phrase if status in HTTPStatus else ''}".rstrip()
    for cause in iterate_causes(error):
        response = getattr(cause, "response", None)
        details = response.get("Error", {}) if isinstance(response, dict) else {}
        if details.get("Code", "") not in ("", str(status)):
            return f"{description} ({details['Code']}: {details.get('Message', '')})"
    return description


def _find_http_status(error: Exception) -> int | None:
    for cause in iterate_causes(error):
        response = getattr(cause, "response", None)
        for status in (
            response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None,
            getattr(response, "status_code", None),
            getattr(cause, "status", None) or getattr(cause, "status_code", None) or getattr(cause, "code", None),
        ):
            if isinstance(status, int) and 300 <= status < 600:
                return status
    return None


def _is_network_failure(error: Exception) -> bool:
    type_names = [base.__name__ for cause in iterate_causes(error) for base in type(cause).__mro__]
    return any(word in name for name in type_names for word in TRANSIENT_TYPE_WORDS)
