"""A prepared corpus, and opening one from its manifest."""

import dataclasses
from typing import Any, Self

from etils import epath

from gptjax.config.data import DataConfig
from gptjax.data.checksums import digest
from gptjax.data.damage import Origin
from gptjax.data.examples import Examples, holds_prompts
from gptjax.data.manifest import members_of, read_manifest, read_tokenizer, shards_of
from gptjax.data.shard_cache import ShardCache
from gptjax.data.shards import Disk, Shard, Tokens
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.data.tokenizers.tuning import for_chats
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, Outage, require
from gptjax.system.files import PathLike, as_path, is_remote

_HELD_SHARDS = 512  # Opening so many takes a few hundredths of a second.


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
    account: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    """What was read, and an example. Only `prepare` fills it in."""
    shards: tuple[Shard, ...] = dataclasses.field(default=(), repr=False)
    """Each of its files of tokens or of lengths."""
    short_by: int = 0
    """The training tokens that were given up, so as to end with a whole example."""
    validates_apart: bool = dataclasses.field(default=False, repr=False)
    """Whether all its validation text comes from files of their own, so that `data.val_fraction` has no say."""
    chats: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    """If it has any: the fingerprint of their `template`, and the `day` that this wrote into them, if it writes one."""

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

    @property
    def packing(self) -> str:
        """`whole` if any of it is kept whole, else `stream`."""
        return "whole" if any(isinstance(split, Examples) for split in self.sources + self.validations) else "stream"

    def with_tokenizer(self, tokenizer: Tokenizer) -> Self:
        """With a model's tokenizer, which equals its own. For chats, that gains a template if it has none."""
        return dataclasses.replace(self, tokenizer=_suited(tokenizer, self.chats, self.path))

    def reaches(self, limit: int) -> bool:
        """Whether it has as many training tokens as this limit allows."""
        return self.train_tokens + self.short_by >= limit

    def require_complete(self) -> None:
        require(self.complete, f"The data in {self.path} is only partly prepared. Finish its shares.")

    def summary(self) -> dict[str, Any]:
        keys = ("path", "documents", "bytes", "train_tokens", "val_tokens", "vocab_size", "fingerprint")
        return {key: getattr(self, key) for key in (*keys, "skipped", "complete", "packing")} | {
            "bytes_per_token": self.bytes / max(self.tokens, 1)
        }


def _suited(tokenizer: Tokenizer, chats: dict[str, Any] | None, path: PathLike) -> Tokenizer:
    if chats:
        tokenizer = for_chats(tokenizer, chats["day"])
        require(
            tokenizer.chat_template.fingerprint == chats["template"],
            f"The chats in {path} were prepared with another chat template than the model or the mixture uses. Name "
            "their raw file, or prepare it again for that model.",
        )
    return tokenizer


def open_corpus(
    path: PathLike, data: DataConfig | None = None, tokenizer: Tokenizer | None = None, *, remade: bool = False
) -> Corpus:
    """Opens what `prepare` made, without its source. Of `data`, `document_masks`, `packing` and `cache_gb` count.

    `tokenizer` saves loading the corpus's own, which it must equal. `remade` says that the caller, if run again, would
    prepare whatever `data` does not name as a prepared folder. Damage to that is then an `Outage`.
    """
    with reaching(path):
        return _open(as_path(path), data or DataConfig(), tokenizer, remade)


def is_sound(path: PathLike) -> bool:
    """Whether a folder holds finished data, with no damage that shows without reading its shards."""
    try:
        return open_corpus(path, DataConfig(packing="stream")).complete
    except Outage:
        raise
    except Error:
        return False


def _open(folder: epath.Path, data: DataConfig, tokenizer: Tokenizer | None, remade: bool) -> Corpus:
    named = {as_path(name) for name in data.mixture or [data.source] if not is_remote(name.removeprefix("gs://"))}
    top = Origin(str(folder), remade and folder not in named)
    manifest = read_manifest(folder, top)
    tokenizer = tokenizer or read_tokenizer(folder, manifest, top)
    members, splits = [], []
    skipped: dict[str, Any] = {}
    for member in members_of(folder, manifest) or [folder]:
        origin = top if member.is_relative_to(folder) else Origin(str(member), top.remade and member not in named)
        about = manifest if member == folder else read_manifest(member, origin, expected=True)
        if about["tokenizer"] != tokenizer.fingerprint:
            raise top.damage(folder / "tokenizer", f"is another tokenizer than {member} was prepared with")
        tokenizer = _suited(tokenizer, about.get("chats"), member)
        members.append(about)
        splits.append(shards_of(member, about, origin))
        for reason, found in about["skipped"].items():
            known = skipped.get(reason, {"count": 0, "examples": []})
            skipped[reason] = {key: known[key] + found[key] for key in known}
    shards = [shard for train, val, *_ in splits for shard in train + val]
    remote = [shard for shard in shards if is_remote(shard.path)]
    fill = ShardCache(int(min(data.cache_gb, 1e9) * 1e9), remote).fill if remote else None
    # The cache may be deleted under a run.
    held = [shard for shard in shards if shard.origin.remade and not is_remote(shard.path)]
    disk = Disk(held if len(held) <= _HELD_SHARDS else ())
    opened = [_splits(*member, data, tokenizer, fill, disk) for member in zip(members, splits, strict=True)]
    sources, validations = zip(*opened, strict=True)
    # Sources may share one validation source.
    distinct = {tuple(shard.digest for shard in val): val for _, val, *_ in splits}.values()
    weights = manifest.get("weights") or [len(source) or 1 for source in sources]
    weights = tuple(weight / sum(weights) for weight in weights)
    kept = [isinstance(s, Examples) and (s.stored.digest if s.stored else True) for s in sources + validations]
    masks = data.document_masks and (tokenizer.eos_id is not None or any(kept))
    chats = next((about["chats"] for about in reversed(members) if "chats" in about), None)
    require(
        not (chats and masks and data.packing == "stream"),
        "With data.packing=stream, data.document_masks would hide a chat's turns from one another. Leave one out.",
    )
    content = [[about["dtype"], about["train"], about["val"]] for about in members]
    totals: dict[str, Any] = {key: sum(about[key] for about in members) for key in ("documents", "bytes", "tokens")}
    return Corpus(
        path=str(folder),
        tokenizer=tokenizer,
        fingerprint=digest(tokenizer.fingerprint, content, weights, masks, *[kept] * any(kept), *[chats] * bool(chats)),
        **totals,
        skipped=skipped,
        sources=sources,
        weights=weights,
        validation=Tokens([shard for val in distinct for shard in val], fill, disk),
        document_masks=masks,
        validations=validations,
        shards=tuple(dict.fromkeys(shard for files in splits for split in files for shard in split)),
        short_by=sum(about.get("lengths", {}).get("train", {}).get("short_by", 0) for about in members),
        validates_apart=all(about["split"] == "source" for about in members),
        chats=chats,
    )


def _splits(
    about: dict[str, Any], files: list[list[Shard]], data: DataConfig, tokenizer: Tokenizer, *readers: Any
) -> list[Tokens]:
    """A source's training and validation splits, each as `Examples` if it is kept whole."""
    train, val = (Tokens(shards, *readers) for shards in files[:2])
    settings, eos_id, at_end = about.get("settings"), tokenizer.eos_id, about["split"] == "end"
    prompted = about["dtype"] == "<u4" and (not settings or settings["prompt_field"] or settings.get("prompt_template"))

    def opened(split: str, tokens: Tokens, stored: list[Shard]) -> Tokens:
        def has_pairs() -> bool:
            if stored:
                return about["lengths"][split]["prompts"]
            return bool(prompted) and holds_prompts(tokens if about["split"] == "source" else train)

        if not (data.packing == "whole" if data.packing else has_pairs()):
            return tokens
        require(
            stored or eos_id is not None or has_pairs(),
            "data.packing=whole cannot tell these documents apart, since their tokenizer has no end token. Prepare "
            "their text with that setting, or leave it out.",
        )
        return Examples(
            tokens.shards,
            *readers,
            stored=stored[0] if stored else None,
            eos_id=eos_id,
            before=train if at_end and tokens is val else None,
            after=val if at_end and tokens is train else None,
            shortened=len(train) + len(val) < about["tokens"],
        )

    return [opened("train", train, files[2]), opened("val", val, files[3])]
