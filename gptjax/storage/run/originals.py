"""A checksummed copy of a work directory's small files, by which a change to one is noticed and undone."""

import base64
import contextlib
import re

from etils import epath

from gptjax.system import checksums, console
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error
from gptjax.system.files import parse_json, set_aside, write_atomic, write_json

NAME = "originals.json"
FORMAT_VERSION = 1
_INSIDE = re.compile(r"(tokenizer/)?\w[\w.-]*")


class Originals:
    """Where the copy is missing or damaged, the files stand as they are."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._warned: set[str] = set()

    def read(self) -> dict[str, bytes]:
        """What each file should hold, by its path in the folder."""
        if (text := self._stored(NAME)) is None:
            return {}
        try:
            content = parse_json(text, NAME)
        except Error:
            content = {}
        if not content or content.get("checksum") != checksums.sealed(content)["checksum"]:
            self._warn(NAME, "is damaged, so the files beside it go unchecked until the run is resumed.")
            return {}
        files = parse_json(text, self._folder / NAME, FORMAT_VERSION)["files"]
        # A work directory may come from anyone, and must not have us write outside it.
        return {name: base64.b64decode(file) for name, file in files.items() if _INSIDE.fullmatch(name)}

    def differs(self, name: str, original: bytes) -> bool:
        if (found := self._stored(name)) == original:
            return False
        fix = "" if found is None else " An edit there has no effect: give a --config flag as you resume instead."
        state = "missing" if found is None else "not as the run wrote it"
        self._warn(name, f"is {state}, so its copy in {NAME} is used.{fix}")
        return True

    def write(self, files: dict[str, bytes]) -> None:
        """The copy comes first, so a kill loses nothing. A file that is not as it was written is set aside."""
        before = self.read()
        if files != before:
            if not before and self._stored(NAME):
                set_aside(self._folder / NAME, "was damaged")
            encoded = {name: base64.b64encode(file).decode() for name, file in files.items()}
            write_json(self._folder / NAME, checksums.sealed({"format_version": FORMAT_VERSION, "files": encoded}))
        for name in files | before:
            if (found := self._stored(name)) == files.get(name):
                continue
            if found and before and found != before.get(name):
                set_aside(self._folder / name, "was not as the run wrote it")
            if name in files:
                write_atomic(self._folder / name, files[name])
            else:
                (self._folder / name).unlink(missing_ok=True)

    def _stored(self, name: str) -> bytes | None:
        with reaching(self._folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return (self._folder / name).read_bytes()
        return None

    def _warn(self, name: str, finding: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            console.warn(f"{self._folder / name} {finding}")
