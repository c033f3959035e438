"""The best recipe that we know. `modern:DEPTH` has so many layers; without a depth, --minutes chooses the size.

Its blocks are nanochat's, with a short convolution and n-gram embeddings, and Muon trains them. Other libraries cannot
run those two parts: for them there is `portable`. docs/dial.md has the rules.
"""

from ml_collections import ConfigDict

from gptjax.config.recipe import recipe


def get_config(depth: str | None = None) -> ConfigDict:
    return recipe(depth, portable=False)
