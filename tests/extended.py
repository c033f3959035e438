"""The manual's extension file, and a way to forget what tests have registered."""

import re
from pathlib import Path

from gptjax.config import extensions

MANUAL = Path(__file__).parents[1] / "docs/extending.md"


def manual_code():
    return re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)


def built_in_entries():
    return {key: entry for key, entry in extensions._ENTRIES.items() if key[1] in extensions.BUILT_IN[key[0]]}


def drop_extensions():
    extensions._ENTRIES = built_in_entries()
    extensions.IMPORTED.clear()
