"""A model's loss on a source of text, with each token scored once."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import numpy as np

from gptjax.config import DataConfig
from gptjax.data import is_prepared, open_corpus, read_documents
from gptjax.data.shards import UNSCORED
from gptjax.inference.evaluable import Evaluable
from gptjax.inference.scoring import Window, score_groups, sliding_windows
from gptjax.system import console
from gptjax.system.errors import require, require_count

LONGEST_DEFAULT_WINDOW = 1024
_TOKENS_AT_ONCE = 16_384


@dataclasses.dataclass(frozen=True)
class Evaluation:
    loss: float
    """Nats a token."""
    perplexity: float
    bits_per_byte: float
    tokens: int
    """How many were scored."""
    bytes: int
    """The UTF-8 size of those tokens."""

    def __getitem__(self, name: str) -> float:
        return dataclasses.asdict(self)[name]


def evaluate(lm: Evaluable, data: DataConfig, limit: int | None, window: int | None, stride: int | None) -> Evaluation:
    context = lm.config.context_length
    for name, value in (("limit", limit), ("window", window), ("stride", stride)):
        if value is not None:
            require_count(name, value)
    width = window or min(context, LONGEST_DEFAULT_WINDOW)
    require(width <= context, f"window={width} exceeds the model's context. Use {context} or less.")
    require((stride or width) <= width, f"stride={stride} would skip tokens. Use the window's {width} or less.")

    nats, tokens, size = 0.0, 0, 0
    windows = _windows(_documents(lm, data), limit or math.inf, width, stride or width)
    with console.Progress("Evaluating", limit) as progress:

        def report(count: int) -> None:
            progress.update(tokens + count, f"{tokens + count:,} tokens")

        for batch in _batches(windows):
            plain = [Window((np.array(w.tokens, np.uint32) & ~UNSCORED).tolist(), w.scored) for w in batch]
            [scores] = score_groups(lm.causal_model, lm.params, [plain], report)
            targets = np.concatenate([w.tokens[-w.scored :] for w in batch])
            counted = targets < UNSCORED
            nats -= float(scores.log_probs[counted].sum(dtype=np.float64))
            tokens += int(counted.sum())
            size += int(lm.tokenizer.token_bytes[targets[counted]].sum())
    require(size, f"There is no text in {data.source}. Check the source.")
    return Evaluation(nats / tokens, float(np.exp(nats / tokens)), nats / size / math.log(2), tokens, size)


def _documents(lm: Evaluable, data: DataConfig) -> Iterator[tuple[int, Iterable[np.ndarray]]]:
    """Each one's unscored first token, and the pieces of the rest. Prepared data gives its validation split."""
    if not is_prepared(data.source):
        yield from ((lm.opening_token, lm.tokenizer.encode_pieces(pieces)) for pieces in read_documents(data))
        return
    corpus = open_corpus(data.source)
    require(
        corpus.tokenizer.fingerprint == lm.tokenizer.fingerprint,
        f"{data.source} was prepared with another tokenizer than the model's. Name the text that it came from.",
    )

    def read(start: int, count: int) -> np.ndarray:
        return corpus.validation.read(np.array([start]), min(count, corpus.val_tokens - start))[0]

    yield int(read(0, 1)[0]), (read(at, _TOKENS_AT_ONCE) for at in range(1, corpus.val_tokens, _TOKENS_AT_ONCE))


def _windows(
    documents: Iterable[tuple[int, Iterable[np.ndarray]]], limit: float, width: int, stride: int
) -> Iterator[Window]:
    """Documents do not see one another. Holds only the end of a document, however long that is."""
    for opening, pieces in documents:
        tokens, first = [opening], 1
        for ids in pieces:
            taken = ids[: int(min(len(ids), limit))].tolist()
            tokens, limit = tokens + taken, limit - len(taken)
            for window in list(sliding_windows(tokens, first, width, stride))[:-1]:  # The last may yet grow.
                first += window.scored
                yield window
            spent = max(0, first - width - 1)
            tokens, first = tokens[spent:], first - spent
            if not limit:
                break
        yield from sliding_windows(tokens, first, width, stride)
        if not limit:
            return


def _batches(windows: Iterable[Window]) -> Iterator[list[Window]]:
    batch, size = [], 0
    for window in windows:
        batch.append(window)
        if (size := size + len(window.tokens) - 1) >= _TOKENS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
