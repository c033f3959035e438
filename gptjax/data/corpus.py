"""A prepared corpus, and opening one from its manifest."""

import dataclasses
import hashlib
import json
import os
from typing import Any

import numpy as np
from etils import epath

from gptjax.config.data import DataConfig
from gptjax.data.shard_cache import ShardCache
from gptjax.data.shards import Shard, Tokens, shard_name
from gptjax.data.sources.file import PREPARATION
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.data.tokenizers.loading import load_tokenizer
from gptjax.system.bucket import reaching, sizes_in
from gptjax.system.errors import Error, require
from gptjax.system.files import PathLike, as_path, is_remote, read_json

FORMAT_VERSION = 1
MANIFEST = "corpus.json"


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


@dataclasses.dataclass(frozen=True, eq=False)
class Corpus:
    """Prepared data. `fingerprint` covers everything about it that shapes a batch, and nothing else."""

    path: str
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    fingerprint: str
    documents: int
    bytes: int
    tokens: int
    """The tokens of `documents`, of which a limit may leave the last few unused."""
    skipped: dict[str, Any]
    sources: tuple[Tokens, ...] = dataclasses.field(default=(), repr=False)
    """The training tokens of each source. There are none while other processes still have work to do."""
    weights: tuple[float, ...] = ()
    validation: Tokens = dataclasses.field(default=Tokens([]), repr=False)
    document_masks: bool = False
    validations: tuple[Tokens, ...] = dataclasses.field(default=(), repr=False)
    """The validation tokens of each source. `validation` joins those that differ."""

    @property
    def complete(self) -> bool:
        return bool(self.sources)

    @property
    def train_tokens(self) -> int:
        return sum(map(len, self.sources))

    @property
    def val_tokens(self) -> int:
        return len(self.validation)

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    def require_complete(self) -> None:
        require(self.complete, f"The data in {self.path} is only partly prepared. Finish its shares.")

    def summary(self) -> dict[str, Any]:
        keys = ("path", "documents", "bytes", "train_tokens", "val_tokens", "vocab_size", "fingerprint")
        return {key: getattr(self, key) for key in (*keys, "skipped", "complete")} | {
            "bytes_per_token": self.bytes / max(self.tokens, 1)
        }


def open_corpus(path: PathLike, data: DataConfig | None = None, tokenizer: Tokenizer | None = None) -> Corpus:
    """Opens what `prepare` made, without its source. Of `data`, `document_masks` and `cache_gb` count.

    `tokenizer` saves loading the corpus's own, which it must equal.
    """
    with reaching(path):
        return _open(as_path(path), data or DataConfig(), tokenizer)


def _open(folder: epath.Path, data: DataConfig, tokenizer: Tokenizer | None) -> Corpus:
    manifest = _read_manifest(folder)
    tokenizer = tokenizer or load_tokenizer(folder / "tokenizer")
    members = [(member, _read_manifest(member)) for member in members_of(folder, manifest)] or [(folder, manifest)]
    splits = []
    skipped: dict[str, Any] = {}
    for member, about in members:
        require(about["tokenizer"] == tokenizer.fingerprint, f"{member} has another tokenizer. Prepare it again.")
        splits.append(_shards(member, about))
        for reason, found in about["skipped"].items():
            known = skipped.get(reason, {"count": 0, "examples": []})
            skipped[reason] = {key: known[key] + found[key] for key in known}
    remote = [shard for train, val in splits for shard in train + val if is_remote(shard.path)]
    fill = ShardCache(int(data.cache_gb * 1e9), remote).fill if remote else None
    sources = tuple(Tokens(train, fill) for train, _ in splits)
    # Sources may share one validation source.
    distinct = {tuple(shard.digest for shard in val): val for _, val in splits}.values()
    weights = manifest.get("weights") or [len(source) for source in sources]
    weights = tuple(weight / sum(weights) for weight in weights)
    masks = data.document_masks and tokenizer.eos_id is not None
    content = [[about["dtype"], about["train"], about["val"]] for _, about in members]
    return Corpus(
        path=str(folder),
        tokenizer=tokenizer,
        fingerprint=digest(tokenizer.fingerprint, content, weights, masks),
        **{key: sum(about[key] for _, about in members) for key in ("documents", "bytes", "tokens")},
        skipped=skipped,
        sources=sources,
        weights=weights,
        validation=Tokens([shard for shards in distinct for shard in shards], fill),
        document_masks=masks,
        validations=tuple(Tokens(val, fill) for _, val in splits),
    )


def members_of(folder: epath.Path, manifest: dict[str, Any]) -> list[epath.Path]:
    """The folders of a mixture's sources."""
    return [as_path(name if is_remote(name) else os.path.join(folder, name)) for name in manifest.get("mixture", [])]


def _read_manifest(folder: epath.Path) -> dict[str, Any]:
    if not (folder / MANIFEST).exists():
        require(
            not (folder / PREPARATION).exists(),
            f"The data in {folder} is only partly prepared. Run `gptjax prepare` again to finish it.",
        )
        raise Error(f"There is no prepared data in {folder}. Check the path, or run `gptjax prepare`.")
    return read_json(folder / MANIFEST, FORMAT_VERSION)


def _shards(folder: epath.Path, manifest: dict[str, Any]) -> list[list[Shard]]:
    """The training and the validation shards, checked against one listing of the folder."""
    if is_remote(folder):
        sizes = sizes_in(str(folder))
    else:
        sizes = {
            entry.name: entry.stat().st_size for entry in os.scandir(folder) if entry.name[0] != "." and entry.is_file()
        }
    dtype, prefix, splits = np.dtype(manifest["dtype"]), f"{folder}/", []
    for split in ("train", "val"):
        total, each, shards = manifest[split]["tokens"], manifest[split]["shard_tokens"], []
        for index, checksum in enumerate(manifest[split]["shards"]):
            name, tokens = shard_name(split, index), min(each, total - index * each)
            if sizes.get(name) != tokens * dtype.itemsize:
                raise Error(f"{prefix}{name} is missing or cut short. Delete {folder} and prepare it again.")
            shards.append(Shard(prefix + name, tokens, dtype, checksum))
        splits.append(shards)
    return splits
