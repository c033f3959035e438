"""The best recipe that exports to transformers and GGUF. It takes a depth or --minutes, as `modern` does."""

from ml_collections import ConfigDict

from gptjax.config.recipe import recipe


def get_config(depth: str | None = None) -> ConfigDict:
    return recipe(depth, portable=True)
