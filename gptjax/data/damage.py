"""Proven damage to prepared data, and what to tell the user about it."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from etils import epath

from gptjax.data.checksums import digest
from gptjax.system.errors import Error, Outage
from gptjax.system.files import read_json


class Damage(Error):
    """A file of prepared data is gone, or was read and is not what was written. A failure to read is never this."""

    path: str
    finding: str


class _PassingDamage(Damage, Outage):
    """The same command prepares the data again."""


class Origin(NamedTuple):
    """The folder that `prepare` was to fill, and whether the command at work would fill it again."""

    folder: str
    remade: bool = False

    def damage(self, path: object, problem: str = "is damaged") -> Damage:
        finding = f"{path} {problem}."
        if self.remade:
            error: Damage = _PassingDamage(
                f"{finding} Run the same command again, which rebuilds the data and goes on."
            )
        else:
            error = Damage(
                f"{finding} Restore it from a copy, or run `gptjax prepare` again with the same source and "
                f"settings, and --out={self.folder}."
            )
        error.path, error.finding = str(path), finding
        return error

    def takes_for_damage(self, found: int, version: int) -> bool:
        """Whether a later format's number may be ours with a bit flipped, in data that can simply be made again."""
        return self.remade and (found ^ version).bit_count() == 1

    def read_sealed(self, path: epath.Path, version: int, unsealed: Collection[str]) -> dict[str, Any]:
        """What `write_sealed` wrote. Files from before there were checksums have only keys among `unsealed`."""
        try:
            content = json.loads(path.read_bytes())
            found = content.get("format_version", 0)
            if found > version and not ("checksum" in content and self.takes_for_damage(found, version)):
                read_json(path, version)  # It refuses.
        except (ValueError, RecursionError, AttributeError, TypeError):
            raise self.damage(path) from None
        if content.keys() - {"format_version", *unsealed} and content.pop("checksum", None) != digest(content):
            raise self.damage(path)
        return content
