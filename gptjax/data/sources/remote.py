"""Reads files over HTTP, through dropped connections and rate limits."""

import errno
import io
import os
import re
import socket
import ssl
import time
from typing import Any

from gptjax.system.console import note
from gptjax.system.errors import Outage, require

ATTEMPTS = 10
FIRST_WAIT_SECONDS = 0.5  # It doubles with each failure in a row.
_LONGEST_WAIT_SECONDS = 300
_TIMEOUT_SECONDS = 60
_READ_THROUGH_BYTES = 1 << 20
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)


def hub_endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def may_pass(error: BaseException | None) -> bool:
    """Whether a request failed for a reason that waiting may cure, by whichever library it was made."""
    causes: list[BaseException] = []
    while error and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    for cause in causes:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return _is_busy(status)
        if isinstance(cause, socket.gaierror):  # The name doesn't exist, unless no name server has answered.
            return cause.errno == socket.EAI_AGAIN
    broken = ConnectionError | TimeoutError | ssl.SSLEOFError
    return any(isinstance(cause, broken) or getattr(cause, "errno", None) in _NO_ROUTE for cause in causes)


def _is_busy(status: int) -> bool:
    return status in (408, 429) or status >= 500


def get(url: str, start: int | None = None, attempts: int = ATTEMPTS) -> Any:
    """A streaming response, from byte `start` if the server allows.

    `attempts` limits the tries at a server that doesn't answer. One that asks for patience gets ATTEMPTS.
    """
    import requests

    headers = {"Accept-Encoding": "identity"} | ({} if start is None else {"Range": f"bytes={start}-"})
    if url.startswith(hub_endpoint() + "/"):
        from huggingface_hub import get_token

        if token := get_token():  # requests drops it on a redirect to another host.
            headers["Authorization"] = f"Bearer {token}"
    failures = 0
    while True:
        failures += 1
        try:
            response = requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
        except (requests.RequestException, ValueError) as error:
            failure = f"Cannot reach {url} ({type(error).__name__}). Check the address and the connection"
            require(may_pass(error), f"{failure}.")
            if failures >= attempts:
                raise Outage(f"{failure}, then run the same command to continue.") from None
            _wait(failures)
            continue
        if response.ok:
            return response
        response.close()
        failure = f"{url} answered {response.status_code} {response.reason}."
        require(
            _is_busy(response.status_code),
            f"{failure} Check the address and your access to it (HF_TOKEN, on the Hugging Face Hub).",
        )
        if failures >= ATTEMPTS:
            raise Outage(f"{failure} Run the same command again later.")
        asked = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", ""))
        if response.status_code == 429:  # The Hub's other answers also say when its window ends.
            asked = asked or re.search(r";t=(\d+)", response.headers.get("RateLimit", ""))
        _wait(failures, float(asked[1]) if asked else 0)


def _wait(failures: int, asked: float = 0) -> None:
    seconds = min(max(asked, FIRST_WAIT_SECONDS * 2 ** (failures - 1)), _LONGEST_WAIT_SECONDS)
    if seconds >= 4:
        note(f"The server is busy or out of reach. Trying again in {seconds:.0f} s.")
    time.sleep(seconds)


class HttpFile(io.RawIOBase):
    """A file of a known size that downloads only what is read, and reconnects where it left off."""

    def __init__(self, url: str, size: int | None) -> None:
        self._url, self._size, self._position = url, size, 0
        self._response: Any = None
        self._version: str | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size or 0)[whence]
        if self._response is not None and 0 < position - self._position <= _READ_THROUGH_BYTES:
            self.readinto(bytearray(position - self._position))  # As between Parquet's columns: it saves a request.
        elif position != self._position:
            self._hang_up()
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        from urllib3.exceptions import HTTPError

        filled = failures = 0
        while filled < len(buffer) and (self._size is None or self._position < self._size):
            try:
                if self._response is None:
                    self._connect()
                content = self._response.raw.read1(len(buffer) - filled)
                if not content and self._size is None:
                    break
            except (HTTPError, OSError):
                content = b""
            if content:
                buffer[filled : filled + len(content)] = content
                filled, self._position, failures = filled + len(content), self._position + len(content), 0
                continue
            failures += 1
            if failures >= ATTEMPTS:
                raise Outage(f"{self._url} keeps breaking off. Run the same command to continue.")
            self._hang_up()
            _wait(failures)
        return filled

    def _connect(self) -> None:
        self._response = response = get(self._url, self._position)
        version = response.headers.get("ETag") or response.headers.get("Last-Modified")
        require(
            self._version in (None, version) and (self._size is None or total_size(response) in (None, self._size)),
            f"{self._url} changed while it was being read. Run the command again.",
        )
        self._version = version
        unwanted = 0 if response.status_code == 206 else self._position  # Some servers ignore Range.
        while unwanted:
            if not (content := response.raw.read(min(unwanted, 1 << 20))):
                raise ConnectionError
            unwanted -= len(content)

    def _hang_up(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response = None

    def close(self) -> None:
        self._hang_up()
        super().close()


def total_size(response: Any) -> int | None:
    size = response.headers.get("Content-Range" if response.status_code == 206 else "Content-Length", "")
    size = size.rpartition("/")[2]
    return int(size) if size.isdigit() else None
