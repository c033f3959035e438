"""The base of the sections to which extensions add keys."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any


@dataclass(frozen=True)
class Extensible:
    extra: tuple[tuple[str, Any], ...] = field(default=(), kw_only=True)  # Read as attributes, like the other keys.

    if not TYPE_CHECKING:  # Else a misspelled key would pass the type checker.

        def __getattr__(self, name: str) -> Any:
            for key, value in vars(self).get("extra", ()):
                if key == name:
                    return value
            raise AttributeError(f"{type(self).__name__} has no key {name!r}")
