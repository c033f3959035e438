"""Turns what `data.source` says into an ordered list of files, each with a stamp of its content."""

import dataclasses
import os
import re

from gptjax.config.data import DataConfig
from gptjax.data.sources.file import File
from gptjax.data.sources.local_files import local_files
from gptjax.data.sources.named import NAMED_DATASETS, needs_network
from gptjax.data.sources.remote_files import bucket_files, http_files, hub_files
from gptjax.data.sources.tfds import tfds_files
from gptjax.system.errors import Error, require
from gptjax.system.files import is_remote

_SCHEMES = {"http": http_files, "https": http_files, "hf": hub_files}
_BOOKKEEPING = re.compile(r"(state|dataset_info|dataset_dict)\.json|cache-[0-9a-f]{16}\w*\.arrow")


def find_files(source: str, data: DataConfig, workdir: str | None = None) -> list[File]:
    """Every file of a source, each with its format where the name or the settings tell it. None is in `workdir`."""
    try:
        if source in NAMED_DATASETS:
            files = NAMED_DATASETS[source]()
        elif source.startswith("tfds:"):
            files = tfds_files(source, data)
        elif source.startswith("gs://"):
            files = bucket_files(source, workdir, data.reading_rules)
        elif is_remote(source):
            scheme = source.partition("://")[0]
            require(scheme in _SCHEMES, f"Cannot read {source}. A URL starts with https://, gs:// or hf://.")
            files = _SCHEMES[scheme](source)
        else:
            files = local_files(source, NAMED_DATASETS, workdir)
    except OSError as error:
        raise Error(f"Cannot read {error.filename or source} ({error.strerror or error}).") from None
    require(files, f"There are no files in {source}. Check data.source.")
    files = [dataclasses.replace(f, format=f.format or data.format or f.named_format) for f in files]
    files = _without_bookkeeping(files) if data.reading_rules > 1 else files
    return files if data.format else _set_aside(files, data)


def is_on_disk(source: str) -> bool:
    """Whether its files can be listed without the network."""
    if source in NAMED_DATASETS:
        return not needs_network(source)
    return not is_remote(source) and not source.startswith("tfds:")


def _without_bookkeeping(files: list[File]) -> list[File]:
    """Of what `datasets` saves to disk, only the tables are data, and not those that it caches beside them."""
    tables = {os.path.dirname(file.path) for file in files if file.path.endswith(".arrow")}
    folders = tables | set(map(os.path.dirname, tables))
    return [
        dataclasses.replace(file, skip=file.skip or "not data")
        if tables and file.stray and _BOOKKEEPING.fullmatch(file.name) and os.path.dirname(file.path) in folders
        else file
        for file in files
    ]


def _set_aside(files: list[File], data: DataConfig) -> list[File]:
    """Marks what lies beside a dataset without being part of it."""
    wanted = [file for file in files if not file.skip]
    if any(re.search(r"(^|_)train(_\d+)?\.bin$", file.name) for file in wanted):
        unwanted = {file.path: "not data" for file in wanted if file.format != "tokens"}
    elif all(file.format == "tokens" for file in wanted):
        unwanted = {}
    else:
        unwanted = {file.path: "binary" for file in wanted if file.format == "tokens"}
        tables = ("json", "csv", "tsv", "parquet", *["arrow"] * (data.reading_rules > 1))
        if any(file.format in tables for file in wanted):
            papers = re.compile(r"(readme|licen[sc]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
            unwanted |= {file.path: "not data" for file in wanted if papers.fullmatch(file.name)}
    return [dataclasses.replace(f, skip=unwanted[f.path]) if f.path in unwanted else f for f in files]
