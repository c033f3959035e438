"""How many training tokens a source holds, as far as that shows without preparing or downloading it."""

from typing import NamedTuple

from gptjax.config.data import DataConfig
from gptjax.data.corpus import open_corpus
from gptjax.data.preparation import folders
from gptjax.data.sources.listing import find_files, is_on_disk
from gptjax.data.sources.splits import divide
from gptjax.system.errors import Error

_BYTES_A_TOKEN = {"byte": 1.0, "char": 1.0, "word": 6.0}
_BYTES_A_PIECE = 4.0  # Subword tokenizers give about 3 to 4.5 on English and on code.
_PIECES = {"fineweb": 10e9, "fineweb_gpt2": 10e9}  # The sample is named for its count of GPT-2's tokens.


class Size(NamedTuple):
    tokens: int
    exact: bool


def training_tokens(data: DataConfig) -> Size | None:
    """Exact for a prepared folder, from the size of FineWeb or of plain text on a disk, else the limit if any."""
    sources = data.mixture or [data.source]
    limit = Size(data.max_tokens, False) if data.max_tokens else None
    if all(source in _PIECES for source in sources):
        return _estimate(data, sum(_PIECES[source] for source in sources) * _BYTES_A_PIECE)
    if not all(map(is_on_disk, sources)):
        return limit
    try:
        if all(map(folders.is_prepared, sources)):
            return Size(sum(open_corpus(source).train_tokens for source in sources), True)
        files = [file for source in sources for file in divide(find_files(source, data), data).train if not file.skip]
    except Error:  # A plan needs no data.
        return limit
    if any(
        file.format in ("parquet", "arrow", "tokens") or not file.name.lower().endswith(file.suffix) for file in files
    ):
        return limit  # Compressed.
    return _estimate(data, sum(file.size for file in files))


def _estimate(data: DataConfig, text_bytes: float) -> Size:
    tokens = text_bytes / _BYTES_A_TOKEN.get(data.tokenizer, _BYTES_A_PIECE)
    tokens *= 1 if data.val_source else 1 - data.val_fraction
    return Size(max(1, int(min(tokens, data.max_tokens or tokens))), False)
