"""Tells transient faults of the network or of storage from permanent ones, and turns both into messages."""

import contextlib
import errno
import re
import socket
from collections.abc import Iterator, Mapping

from torchtitan.errors import InputError, RunError
from torchtitan.redaction import without_secrets

_ERRNO_NAMES = (
    "EAGAIN EBUSY EDQUOT EHOSTDOWN EHOSTUNREACH EINTR EIO ENETDOWN ENETRESET ENETUNREACH ENFILE ENOBUFS ENOLCK ENOLINK "
    "ENOMEM ENOSPC ENOTCONN ECOMM EREMOTEIO ESHUTDOWN ESTALE ETIMEDOUT"
)
_ERRNOS = {getattr(errno, name) for name in _ERRNO_NAMES.split() if hasattr(errno, name)}
_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505}
# S3 and its credential service send these with a status of 400, 403 or 409.
_S3_CODES = {"ExpiredToken", "OperationAborted", "RequestTimeout", "Throttling", "ThrottlingException"}

# The clients' errors share no base class, and most clients are optional, so their classes are known by name.
_TRANSIENT_CLASSES = {
    *("NetworkError", "ProxyError", "RemoteProtocolError", "TimeoutException"),  # httpx and httpcore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("ConnectionError", "HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore; Python's too
    *("ChunkedEncodingError", "ProtocolError", "Timeout", "TimeoutError"),  # requests and urllib3; Python's too
    *("IncompleteRead", "SSLEOFError", "XetDownloadError"),
}
_PERMANENT_CLASSES = {"LocalProtocolError", "OfflineModeIsEnabled", "SSLCertVerificationError"}


def is_transient(error: BaseException) -> bool:
    """Says whether the same request may succeed later. Clients wrap one another's errors, so the causes count too.

    A lost connection, a timeout, throttling, a server's error and a stale or full file system are transient. A missing
    file, a refusal, malformed content and `HF_HUB_OFFLINE` are not.
    """
    causes = list(_causes(error))
    classes = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if classes & _PERMANENT_CLASSES:
        return False
    # A server's answer says more than the wrapper: fsspec reports a 503 as a missing file, and s3fs a 400 as EIO.
    for cause in causes:
        if (verdict := _status_is_transient(cause)) is not None:
            return verdict
    return bool(classes & _TRANSIENT_CLASSES) or any(
        isinstance(cause, socket.gaierror) or _errno_of(cause) in _ERRNOS for cause in causes
    )


def _errno_of(error: BaseException) -> int | None:
    """Libraries in Rust, such as safetensors, give the error number only in the message."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    found = re.search(r"\(os error (\d+)\)", str(error))
    return int(found[1]) if found else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _status_is_transient(error: BaseException) -> bool | None:
    """Returns None if the error holds no HTTP error status."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):  # botocore's
        if response.get("Error", {}).get("Code") in _S3_CODES:
            return True
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    elif type(error).__name__ == "HttpError":  # gcsfs's
        status = getattr(error, "code", None)
    else:  # that of httpx or requests; of aiohttp or urllib
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status in _STATUSES if isinstance(status, int) and status >= 400 else None


def short_message(error: BaseException) -> str:
    """Returns the error's message as a part of one line, with no secrets."""
    return " ".join(without_secrets(str(error)).split())[:300].rstrip(".") or type(error).__name__


def root_message(error: BaseException) -> str:
    """Returns the first cause's message, since `requests` wraps it in three layers that each repeat the last."""
    *_, root = _causes(error)
    return getattr(root, "strerror", None) or short_message(root)


def error_for(cause: BaseException, message: str) -> RunError:
    """A transient cause is a failure that a restart may mend. Any other is the user's input."""
    return RunError(message) if is_transient(cause) else InputError(message)


def unreadable(path: object, error: Exception) -> RunError:
    return error_for(error, f"Cannot read {path}: {getattr(error, 'strerror', None) or short_message(error)}.")


@contextlib.contextmanager
def reported_as(
    kind: type[RunError], what: str, advice: str = "", catching: type[Exception] = Exception
) -> Iterator[None]:
    """Turns an error of the block into `kind`, with the message `what: cause. advice`.

    A transient fault becomes a plain `RunError`, so it is never reported as wrong input. By default every error is
    caught, since the stores' clients share no base class for theirs.
    """
    try:
        yield
    except InputError as error:
        if error.__context__ and is_transient(error.__context__):
            raise RunError(str(error)) from None
        raise
    except RunError:
        raise
    except catching as error:
        cause = str(getattr(error, "strerror", None) or error) or type(error).__name__
        message = f"{what}: {cause.rstrip('.')}. {advice}".rstrip()
        raise (RunError if is_transient(error) else kind)(message) from None


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Reports an `OSError` by the name of the file that failed, which may be one under `path`."""
    try:
        yield
    except OSError as error:
        raise unreadable(error.filename or path, error) from None


@contextlib.contextmanager
def ignore_missing(path: object) -> Iterator[None]:
    """Skips the rest of a block that finds no such file. A file system that has stalled is not taken for empty."""
    try:
        yield
    except RunError:
        raise
    except (OSError, ValueError) as error:
        if is_transient(error):
            raise unreadable(path, error) from None
