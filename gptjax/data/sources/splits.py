"""Divides a source's files between training and validation, by `data.val_source` or by their names."""

import collections
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from gptjax.config.data import DataConfig
from gptjax.data.sources.file import File
from gptjax.data.sources.listing import find_files
from gptjax.data.sources.tfds import tfds_validation
from gptjax.system.errors import require

_SPLIT_OF = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_OF |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
_WORD = re.compile(rf"(?<![^-_.\d])({'|'.join(_SPLIT_OF)})(?:set)?(?![^-_.\d])")  # Never between spaces, as in a title.
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # Also of TestData.
_NUMBERING = re.compile(r"\d+-of-\d+(-[0-9a-f]{8,})?|[-_.\d]")
_DATA_SUFFIXES = ("", ".raw", ".tokens", ".text", *(f".{word}" for word in _SPLIT_OF))


class Splits(NamedTuple):
    train: list[File]
    """With those that are marked to be skipped, which preparing counts."""
    validation: list[File]
    left_out: dict[str, list[File]]
    """By the reason."""


class _Label(NamedTuple):
    split: str
    rest: str
    """What the name has beside the split and the numbering."""
    place: str
    """The folder in which that name stands."""
    is_folder: bool


def find_splits(data: DataConfig, workdir: str | None = None) -> Splits:
    """Of `data.source`. Nothing in `workdir` is data."""
    train, validation, left_out = divide(find_files(data.source, data, workdir), data)
    if val_source := data.val_source or tfds_validation(data):
        left_out = {"data.val_source takes its place": validation} | left_out
        named = find_files(val_source, data, workdir)
        validation = (data.reading_rules > 1 and divide(named, data).validation) or named
    taken = {file.identity for file in validation}
    train = [file for file in train if file.identity not in taken]
    require(train, f"data.val_source takes every file of {data.source}. Name separate sources.")
    left_out = {why: [file for file in files if file.identity not in taken] for why, files in left_out.items()}
    return Splits(train, validation, {why: files for why, files in left_out.items() if files})


def divide(files: list[File], data: DataConfig) -> Splits:
    """The files of one source. Unless their names plainly make splits, all are for training."""
    wanted = [file for file in files if not file.skip]
    fates = _by_name(wanted) if data.reading_rules > 1 and wanted else {}
    if not fates:
        held = [file for file in wanted if file.format == "tokens" and re.search(r"(^|_)val[_.]", file.name)]
        fates = {file.path: "validation" for file in held if len(held) < len(wanted)}
    groups = collections.defaultdict(list)
    for file in files:
        groups[fates.get(file.path, "train")].append(file)
    return Splits(groups.pop("train", []), groups.pop("validation", []), dict(groups))


def seemingly_held_out(files: list[File]) -> list[File]:
    """Of files that are all trained on, those whose names hint at another split."""
    start = len(common_folder(files))
    hints = [{_SPLIT_OF.get(word.lower()) for word in _WORDS.findall(file.path[start:])} for file in files]
    beside_train = any("train" in hint for hint in hints)
    found = [
        file
        for file, hint in zip(files, hints, strict=True)
        if hint - {"train", None} and "train" not in hint and not file.records and (beside_train or _is_data(file))
    ]
    return found if len(found) < len(files) else []


def common_folder(files: Iterable[File]) -> str:
    return os.path.commonprefix([file.path for file in files]).rpartition("/")[0]  # noqa: RUF071  URLs too.


def _by_name(files: list[File]) -> dict[str, str]:
    """By path, the split of a file or why it is left out. It is empty if the names may have come about by chance."""
    root = common_folder(files)
    if not any("train" in file.path[len(root) :].lower() for file in files):
        return {}
    labels = {file.path: label for file in files if (label := _label(file, root))}
    others = [file for file in files if file.path not in labels]
    train = {label.rest for label in labels.values() if label.split == "train"}
    held = {label.rest for label in labels.values() if label.split != "train"}
    if not (train & held or (train and held and "" in train | held and not others)):
        return {}
    if others:  # As in a tree of code with some data, or with a folder of tests.
        data = [file for file in files if file.path in labels and _is_data(file)]
        if 2 * len(data) <= len(files) and 2 * sum(file.size for file in data) <= sum(file.size for file in files):
            return {}
    fates = {path: "the test split" if label.split == "test" else label.split for path, label in labels.items()}
    beside = {label.place for label in labels.values()}
    under = tuple({f"{label.place}/" for label in labels.values() if label.is_folder})
    strays = (f for f in others if os.path.dirname(f.path) in beside or f.path.startswith(under) or not _is_data(f))
    return fates | {file.path: "in no split" for file in strays}


def _label(file: File, root: str) -> _Label | None:
    """From the outermost folder below `root` whose name opens with a split, or else from the name of a data file."""
    if file.records:  # A library has chosen the split.
        return None
    *folders, name = file.path[len(root) + 1 :].split("/")
    for depth, folder in enumerate(folders):
        if found := _WORD.match(folder.lower().removeprefix("split=")):
            return _labelled(found, "/".join([root, *folders[:depth]]), True)
    stem = name.lower().rpartition(file.suffix)[0] if file.named_format else name.lower()
    found = _WORD.search(stem) if _is_data(file) else None
    return found and _labelled(found, os.path.dirname(file.path), False)


def _labelled(found: re.Match[str], place: str, is_folder: bool) -> _Label:
    rest = _NUMBERING.sub("", found.string[: found.start()] + found.string[found.end() :])
    return _Label(_SPLIT_OF[found[1]], rest, place, is_folder)


def _is_data(file: File) -> bool:
    return file.named_format is not None or file.suffix in _DATA_SUFFIXES
