"""Which weights a run trains: all, or those that `train.trainable` names."""

import fnmatch

from gptjax.config import Config, extensions
from gptjax.model.weights import Params, by_name, nested
from gptjax.system.errors import require


def trained(config: Config, weights: Params) -> Params:
    """The part of a tree of weights, or of their specs, that trains."""
    patterns = extensions.setting(config.train, "trainable")
    if not patterns:
        return weights
    named, chosen = by_name(weights), set()
    for pattern in patterns:
        matches = {name for name in named if fnmatch.fnmatchcase(name, pattern)}
        require(matches, f"train.trainable has {pattern!r}, which matches no weight. They are: {', '.join(named)}.")
        chosen |= matches
    return nested({name: named[name] for name in chosen})


def replaced(weights: Params, part: Params) -> Params:
    """The whole tree, with the part's weights in their places."""
    return weights | {key: replaced(weights[key], new) if isinstance(new, dict) else new for key, new in part.items()}
