"""A model's loss on a source of text, or on prepared data as training validates, with each token scored once."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gptjax.config import DataConfig, build
from gptjax.config.data import SOURCE_KEYS
from gptjax.config.training import DTYPES
from gptjax.data import is_prepared
from gptjax.data.loader import Figures, bits_per_byte
from gptjax.inference.documents import Documents, Encoded
from gptjax.inference.evaluable import Evaluable
from gptjax.inference.revalidation import Revalidation
from gptjax.inference.scoring import Window, computing_in, score_groups, sliding_windows
from gptjax.system import console
from gptjax.system.errors import did_you_mean, require, require_choice, require_count
from gptjax.system.files import PathLike

LONGEST_DEFAULT_WINDOW = 1024  # For a model that no run of ours trained.
LARGEST_LIMIT = 10**15
LOSSY = "This tokenizer loses some of a text, so there are no bits per byte. Compare only with its own losses."
_TOKENS_AT_ONCE = 16_384


@dataclasses.dataclass(frozen=True)
class Evaluation:
    loss: float
    """Nats a token."""
    perplexity: float
    bits_per_byte: float | None
    """None if the tokenizer is lossy."""
    tokens: int
    """How many were scored."""
    bytes: int
    """The UTF-8 size of those tokens."""
    window: int
    stride: int
    document_masks: bool
    """Whether documents were kept from seeing one another."""
    dtype: str
    loss_by_source: list[float | None] | None
    """Of a mixture, whose `loss` weights them."""
    notes: list[str]
    """What a reader of the figures must know, such as how they differ from those of the model's run."""

    def __getitem__(self, name: str) -> Any:
        return dataclasses.asdict(self)[name]


def source_settings(source: PathLike, settings: dict[str, Any]) -> DataConfig:
    """None leaves a setting at its default."""
    for key in settings:
        known = key in (*SOURCE_KEYS, "packing")
        require(known, f"{key} is no setting of how a source is read.{did_you_mean(key, SOURCE_KEYS)}")
    given = {key: value for key, value in settings.items() if value is not None}
    return build(DataConfig, {"source": source, **given}, "data.")


def evaluate(
    lm: Evaluable,
    data: DataConfig,
    limit: int | None,
    window: int | None,
    stride: int | None,
    masks: bool | None,
    dtype: str | None,
) -> Evaluation:
    require_limit(limit)
    width = checked_window(lm, window)
    if window is None and not lm.measure:
        width = min(width, LONGEST_DEFAULT_WINDOW)
    require_count("stride", step := width if stride is None else stride)
    require(step <= width, f"stride={stride} would skip tokens. Use the window's {width} or less.")
    require_choice("dtype", dtype or DTYPES[0], DTYPES)

    if is_prepared(data.source):
        for key in SOURCE_KEYS:
            unset = getattr(data, key) == getattr(DataConfig, key)
            require(unset, f"{data.source} is prepared, so no file of it is read again. Leave {key} out.")
        again = Revalidation(lm, data.source, limit, width, step, masks, dtype, data.packing)
        figures, masks, dtype, notes = again.score(), again.masks, again.dtype, again.notes()
    else:
        require(masks is not False, "Documents of a text never see one another. To pack them, prepare the text first.")
        require(data.packing is None, "Documents of a text are scored alone. To pack them, prepare the text first.")
        masks, dtype = True, dtype or lm.model.execution.dtype
        documents = Documents(lm.tokenizer, data, width)
        figures, notes = _score_text(lm, documents, limit, width, step, dtype), documents.notes()
        require(figures.tokens, f"There is no text in {data.source}. Check the source.")
        if lm.measure:
            notes.append(
                "This is not the run's own measure: it scores the text as given, each document alone. For the "
                "validation loss, name the run's prepared data, which is data.path in its run.json."
            )
    notes += [LOSSY] * (not lm.tokenizer.lossless)
    loss, bits, tokens, size, by_source = figures
    with np.errstate(over="ignore"):
        return Evaluation(loss, float(np.exp(loss)), bits, tokens, size, width, step, masks, dtype, by_source, notes)


def require_limit(limit: int | None) -> None:
    if limit is not None:
        require_count("limit", limit)
        require(limit <= LARGEST_LIMIT, f"limit must be at most {LARGEST_LIMIT:,}. Leave it out to score everything.")


def checked_window(lm: Evaluable, window: int | None) -> int:
    width, context = lm.window if window is None else window, lm.config.context_length
    require_count("window", width)
    require(width <= context, f"window={width} exceeds the model's context. Use {context} or less.")
    return width


def _score_text(
    lm: Evaluable, documents: Iterable[Encoded], limit: int | None, width: int, stride: int, dtype: str
) -> Figures:
    nats, tokens, size, model = 0.0, 0, 0, computing_in(lm.causal_model, dtype)
    with console.Progress("Evaluating", limit) as progress:

        def report(count: int) -> None:
            progress.update(tokens + count, f"{tokens + count:,} tokens")

        for batch in _batches(_windows(documents, lm.opening_token, limit or math.inf, width, stride)):
            [scores] = score_groups(model, lm.params, [batch], report)
            nats -= float(scores.log_probs.sum(dtype=np.float64))
            tokens += len(scores.log_probs)
            size += int(lm.tokenizer.token_bytes[np.concatenate([w.tokens[-w.scored :] for w in batch])].sum())
    return Figures(nats / max(tokens, 1), bits_per_byte(lm.tokenizer, nats, size), tokens, size, None)


def _windows(documents: Iterable[Encoded], opening: int, limit: float, width: int, stride: int) -> Iterator[Window]:
    """Documents do not see one another. A pair has the windows of its whole text, but scores only its answer."""
    for pieces, prompt, opened in documents:
        before = [*prompt] if opened else [opening, *prompt]
        unscored = len(before) - 1
        for tokens, scored in _slide(before, pieces, limit, width, stride):
            scored, unscored = max(0, scored - unscored), max(0, unscored - scored)
            limit -= scored
            if scored:
                yield Window(tokens, scored)
        if not limit:
            return


def _slide(tokens: list[int], pieces: Iterable[np.ndarray], limit: float, width: int, stride: int) -> Iterator[Window]:
    """Over `tokens` and up to `limit` more. Holds only the end of a document, however long that is."""
    first = 1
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


def _batches(windows: Iterable[Window]) -> Iterator[list[Window]]:
    batch, size = [], 0
    for window in windows:
        batch.append(window)
        if (size := size + len(window.tokens) - 1) >= _TOKENS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
