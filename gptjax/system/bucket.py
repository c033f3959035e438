"""The client for Cloud Storage, and what to tell the user when it fails."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from gptjax.system import scopes
from gptjax.system.errors import Error, Outage


def filesystem(**options: Any) -> Any:
    import fsspec

    # Other hosts write to the bucket too, so a remembered listing goes stale. A zonal bucket's objects would stay open.
    return fsspec.filesystem("gcs", use_listings_cache=False, finalize_on_close=True, **options)


@scopes.shared
def _quietly() -> Iterator[None]:
    """The client would log a traceback for each failure that `reaching` reports."""
    with scopes.muted_logger("gcsfs"):
        yield


@contextlib.contextmanager
def reaching(path: object) -> Iterator[None]:
    """Turns what a bucket's client raises, once its retries are spent, into advice."""
    on_bucket = str(path).startswith("gs://")
    try:
        with _quietly() if on_bucket else contextlib.nullcontext():
            yield
    except Exception as error:
        if not (on_bucket and _is_the_clients(error)):
            raise
        failure = f"Cannot use {path} ({type(error).__name__}: {' '.join(str(error).split())})."
        if _may_pass(error):
            raise Outage(f"{failure} The bucket or the network is down. Run the same command again later.") from None
        raise Error(
            f"{failure} Check the bucket's name and your credentials (gcloud auth application-default login)."
        ) from None


def _may_pass(error: Exception) -> bool:
    import aiohttp
    import requests

    status = getattr(error, "code", None)
    busy = isinstance(status, int) and (status in (408, 429) or status >= 500)
    # gcsfs raises a ProxyError, one of requests' own, for a 502.
    return busy or isinstance(error, ConnectionError | TimeoutError | aiohttp.ClientError | requests.ConnectionError)


def _is_the_clients(error: Exception) -> bool:
    """By where it was raised. Its type won't tell: a 400 is a ValueError, and a 403 an OSError, like a full disk."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(("gcsfs.", "fsspec.asyn")) for module in modules)
