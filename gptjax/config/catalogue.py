"""The shipped configs: what each is, and each as a file to edit."""

import ast
from dataclasses import dataclass

from gptjax.config.loading import ConfigFile, shipped_configs
from gptjax.config.schema import Config, build, flatten
from gptjax.system.errors import did_you_mean, require


@dataclass(frozen=True)
class ShippedConfig:
    name: str
    variants: tuple[str, ...]
    description: str
    text: str  # A config file that gives the same settings wherever it is saved.


def list_configs(name: str | None = None) -> list[ShippedConfig]:
    """Every shipped config, or only the one called `name`, which may have a `:variant`."""
    shipped = shipped_configs()
    if name is None:
        return [_described(each) for each in shipped]
    stem = name.partition(":")[0]
    require(
        stem in shipped,
        f"There is no shipped config {stem}.{did_you_mean(stem, shipped)} Choose one of: {', '.join(shipped)}.",
    )
    return [_described(name)]


def _described(name: str) -> ShippedConfig:
    file = ConfigFile(name)
    text = file.path.read_text(encoding="utf-8")
    about = ast.get_docstring(ast.parse(text)) or ""
    if file.variant is not None:  # The file itself would leave the variant to whoever loads it.
        settings, defaults = flatten(build(Config, file.load())), flatten(Config())
        lines = [f"config.{key} = {value!r}" for key, value in settings.items() if value != defaults.get(key)]
        body = "".join(f"    {line}\n" for line in ("config = gptjax.default_config()", *lines, "return config"))
        text = f'"""The settings of {name}."""\n\nimport gptjax\n\n\ndef get_config():\n{body}'
    return ShippedConfig(name, file.variants, about.partition("\n")[0], text)
