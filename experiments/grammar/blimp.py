"""Reads BLiMP's minimal pairs (Warstadt et al., 2020; CC BY 4.0), and scores a model on them."""

import collections
import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gptjax

HOME = "https://github.com/alexwarstadt/blimp/archive/refs/heads/master.zip"


class Pair(NamedTuple):
    good: str
    bad: str
    paradigm: str
    phenomenon: str


def read(path: Path, limit: int) -> list[Pair]:
    """The first `limit` pairs of each paradigm, from a JSON Lines file, a folder of them, or BLiMP's archive."""
    paradigms = collections.defaultdict(list)
    for name, content in _files(path):
        for number, line in enumerate(io.BytesIO(content), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                pair = Pair(*(record[key] for key in ("sentence_good", "sentence_bad", "UID", "linguistics_term")))
            except (KeyError, TypeError, ValueError):
                raise gptjax.Error(f"Line {number} of {name} is not one of BLiMP's pairs. Check --blimp.") from None
            # The paper counts these two paradigms under argument structure.
            phenomenon = pair.phenomenon.replace("s-selection", "argument_structure")
            paradigms[pair.paradigm].append(pair._replace(phenomenon=phenomenon))
    if min([limit, *map(len, paradigms.values())]) < 2 or not paradigms:
        raise gptjax.Error(f"An interval needs 2 pairs of each paradigm. Check --pairs, and that {path} has them.")
    return [pair for pairs in paradigms.values() for pair in pairs[:limit]]


def judge(lm: gptjax.LanguageModel, pairs: Sequence[Pair]) -> np.ndarray:
    """For each pair, 1 if the good sentence is the likelier, 0 if the bad one is, and a half for a tie."""
    scores = lm.score([sentence for pair in pairs for sentence in (pair.good, pair.bad)], first=True)
    good, bad = np.array([each.sum(dtype=np.float64) for each in scores]).reshape(-1, 2).T
    return (np.sign(good - bad) + 1) / 2


def estimate(values: np.ndarray, pairs: Sequence[Pair]) -> tuple[float, float]:
    """The mean over paradigms, and the half-width of its 95% interval.

    The paradigms are all that BLiMP has, and only the pairs within each are a sample: the interval is stratified.
    """
    paradigms = np.array([pair.paradigm for pair in pairs])
    strata = [values[paradigms == paradigm] for paradigm in np.unique(paradigms)]
    error = np.sqrt(sum(stratum.var(ddof=1) / len(stratum) for stratum in strata)) / len(strata)
    return float(np.mean([stratum.mean() for stratum in strata])), float(1.96 * error)


def _files(path: Path) -> Iterator[tuple[str, bytes]]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for name in sorted(archive.namelist()):
                if name.endswith(".jsonl") and name.split("/")[1:-1] == ["data"]:
                    yield name, archive.read(name)
    else:
        for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
            yield str(file), file.read_bytes()
