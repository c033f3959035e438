"""Results on stdout, as JSON lines or as a table."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gptjax.system.console import table


def print_json(fields: Mapping[str, Any]) -> None:
    print(json.dumps(_finite(fields)), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(table(header, rows), flush=True)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
