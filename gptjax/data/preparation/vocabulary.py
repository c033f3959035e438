"""Fits a tokenizer to a corpus: trains one, with the same result on every run, or checks one that is borrowed."""

import collections
import heapq
import io
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator

from gptjax.config.data import DataConfig
from gptjax.data.preparation.passages import PASSAGE_CHARS, Passage, group_files, passages
from gptjax.data.sources.file import File
from gptjax.data.sources.readers import Reader
from gptjax.data.tokenizers.borrowed import how_to_end
from gptjax.data.tokenizers.cutting import cut
from gptjax.data.tokenizers.kinds import CharTokenizer, SentencePieceTokenizer, Tokenizer, WordTokenizer
from gptjax.system.console import Progress, note, quantity, warn
from gptjax.system.errors import Error, require
from gptjax.system.files import is_remote

_SNIPPET_CHARS = 2048
_SAMPLED_GROUPS = 16
_SAMPLED_REMOTE_CHARS = 256 << 20
_CHARS_PER_TOKEN = 4  # A guess at how far into a source `max_tokens` reaches.
_CHECKED_CHARS, _CHECKED_SNIPPETS = 8 << 20, 256


def train_tokenizer(sources: list[list[File]], validation: list[File], data: DataConfig) -> Tokenizer:
    """Trains the kind that `data.tokenizer` names, on the files of each source."""
    for file in itertools.chain(*sources, validation):
        require(
            file.skip or file.format != "tokens",
            f"{file.path} holds tokens, so no tokenizer can be trained on it. Set data.tokenizer to the one "
            "that made them, such as openai-community/gpt2.",
        )
    return TRAINERS[data.tokenizer](sources, validation, data)


def require_suited(tokenizer: Tokenizer, sources: list[list[File]], data: DataConfig) -> None:
    """Refuses a borrowed tokenizer that would run documents together, or lose much of a sample of any source."""
    joins = tokenizer.eos_id is None and data.end_token is None
    if data.reading_rules == 1 or (tokenizer.lossless and not joins):
        return
    for files in sources:
        if not (texts := [file for file in files if not file.skip and file.format != "tokens"]):
            continue
        sample = list(_candidates(texts, data, _CHECKED_CHARS))
        where = texts[0].path + " and the files with it" * (len(texts) > 1)
        if joins and sum(passage.opens and not passage.chat for passage in sample) > 1:
            finding = f"names no end token, so nothing tells one document of {where} from the next."
            require(not tokenizer.named, f"The tokenizer {finding} {how_to_end(tokenizer)}")
            warn(f"the tokenizer {finding}")
        if not tokenizer.lossless and tokenizer.kind != data.tokenizer:  # Not a `word` one that was asked for.
            _require_kept(tokenizer, sample, where, data)


def _require_kept(tokenizer: Tokenizer, sample: list[Passage], where: str, data: DataConfig) -> None:
    """Lost are the characters that decoding doesn't give back: unknown ones, and those that are folded or dropped."""
    snippets = [snippet.strip() for p in sample for snippet in cut([p.prompt + p.text], _SNIPPET_CHARS)]
    snippets = random.Random(0).sample(snippets, min(len(snippets), _CHECKED_SNIPPETS))
    lost: collections.Counter[str] = collections.Counter()
    for snippet, ids in zip(snippets, tokenizer.encode_batch(snippets), strict=True):
        lost += collections.Counter(snippet) - collections.Counter(tokenizer.decode(ids))
    if lost:
        share = lost.total() / sum(map(len, snippets))
        commonest = ", ".join(repr(character) for character, _ in lost.most_common(5))
        finding = f"loses {100 * share:.3g}% of the characters in a sample of {where}, most often {commonest}."
        require(
            share <= data.max_lost_share,
            f"The tokenizer {finding} Choose a tokenizer or a model that knows this text, or accept the loss "
            f"with --config.data.max_lost_share={math.ceil(100 * share) / 100:g}.",
        )
        warn(f"the tokenizer {finding}")


def _read(files: list[File], data: DataConfig, chars: float = math.inf) -> Iterator[Passage]:
    for file in files:
        for item in passages(Reader(file, data)):
            if isinstance(item, Passage):
                yield item
                if (chars := chars - len(item.prompt) - len(item.text)) <= 0:
                    return


def _require_text(found: object, data: DataConfig) -> None:
    require(found, f"There is no text in {', '.join(data.mixture) or data.source}. Check data.source.")


def _everything(sources: list[list[File]], data: DataConfig) -> Iterator[Passage]:
    """Every passage that preparing can reach, if each character is a token."""
    # Preparing tokenizes a little beyond the passage that it stops at.
    limit = (data.max_tokens or math.inf) / (1 - data.val_fraction) + 4 * PASSAGE_CHARS
    with Progress("Collecting characters") as progress:
        for files in sources:
            train = 0
            for passage in _read(files, data):
                yield passage
                train += 0 if passage.measure(data.val_fraction)[1] else len(passage.text)
                progress.update(train)
                if train >= limit:
                    break


def _counted(passage: Passage) -> int:
    """A tokenizer has an end token if it meets several documents, and each turn of a chat is one to it."""
    return len(passage.chat.messages) if passage.chat else passage.opens


def _train_char(sources: list[list[File]], validation: list[File], data: DataConfig) -> Tokenizer:
    characters: set[str] = set()
    documents = 0
    for passage in _everything(sources, data):
        characters.update(passage.prompt, passage.text, "System:User" * bool(passage.chat))
        documents += _counted(passage)
    _require_text(characters, data)
    for passage in _read(validation, data):
        characters.update(passage.prompt, passage.text)
    return CharTokenizer("".join(sorted(characters)), eos=documents > 1)


def _candidates(files: list[File], data: DataConfig, most: float = math.inf) -> Iterator[Passage]:
    """The passages to sample from: all of a small source, and evenly spaced files of a large one."""
    reach = (data.max_tokens or math.inf) * _CHARS_PER_TOKEN
    groups = group_files(files)
    starts = itertools.accumulate((sum(file.size for file in group) for group in groups), initial=0)
    groups = [group for group, start in zip(groups, starts, strict=False) if start < reach]
    count = min(len(groups), _SAMPLED_GROUPS)
    if is_remote(files[0].path):
        reach = min(reach, max(_SAMPLED_REMOTE_CHARS, data.sample_chars))
    for index in range(count):
        yield from _read(groups[index * len(groups) // count], data, max(min(reach, most), PASSAGE_CHARS) / count)


def _sample(sources: list[list[File]], data: DataConfig) -> tuple[list[str], int, bool]:
    """Random snippets, the number of documents met, and whether the snippets are all the text there is."""
    draw, sample, documents = random.Random(0).random, [], 0
    whole = data.max_tokens is None and all(len(group_files(files)) == 1 for files in sources)
    with Progress("Sampling text for the tokenizer") as progress:
        for files in sources:
            kept: list[tuple[float, str]] = []
            size = 0
            for passage in _candidates(files, data):
                documents += _counted(passage)
                progress.update(documents, f"{documents:,} documents")
                for snippet in (*cut([passage.prompt], _SNIPPET_CHARS), *cut([passage.text], _SNIPPET_CHARS)):
                    heapq.heappush(kept, (draw(), snippet))
                    size += len(snippet)
                    while size > data.sample_chars / len(sources) and len(kept) > 1:
                        size, whole = size - len(heapq.heappop(kept)[1]), False
            sample += [snippet for _, snippet in sorted(kept)]
    _require_text(sample, data)
    return sample, documents, whole


def _train_word(sources: list[list[File]], validation: list[File], data: DataConfig) -> Tokenizer:
    sample, documents, whole = _sample(sources, data)
    counts = collections.Counter(word for snippet in sample for word in snippet.split())
    eos = documents > 1
    unk = bool(validation) or not whole or len(counts) + eos > data.vocab_size
    unk |= max(map(len, counts)) >= _SNIPPET_CHARS // 4  # So long a word may be a piece of a longer one.
    require(data.vocab_size > unk + eos, f"data.vocab_size={data.vocab_size} leaves no room for words. Raise it.")
    words = sorted(counts, key=lambda word: (-counts[word], word))
    return WordTokenizer(words[: data.vocab_size - unk - eos], unk, eos)


def _train_sentencepiece(sources: list[list[File]], validation: list[File], data: DataConfig) -> Tokenizer:
    import sentencepiece

    sample, _, _ = _sample(sources, data)
    note(
        f"Training a {data.vocab_size:,}-token {data.tokenizer} tokenizer on "
        f"{quantity(sum(map(len, sample)))} characters."
    )

    def train(vocab_size: int) -> bytes:
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type=data.tokenizer,
            vocab_size=vocab_size,
            # These four make it lossless.
            normalization_rule_name="identity",
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            character_coverage=0.9999,
            max_sentence_length=4 * _SNIPPET_CHARS,
            unk_id=0,
            eos_id=1,
            bos_id=-1,
            num_threads=8,  # Sums of floats, and so the pieces, depend on this number.
            minloglevel=2,
        )
        return model.getvalue()

    try:
        return SentencePieceTokenizer(train(data.vocab_size), data.tokenizer)
    except (RuntimeError, ValueError) as error:
        problem, fix = "cannot be trained on this text", "Set data.tokenizer=byte"
        if most := re.search(r"value <= (\d+)", str(error)):
            problem, fix = "needs more text than there is", f"Set data.vocab_size to at most {most[1]}"
        elif least := re.search(r"required_chars. \d+ vs (\d+)", str(error)):
            problem, fix = "has no room for the text's characters", f"Set data.vocab_size to at least {least[1]}"
        raise Error(f"A {data.tokenizer} tokenizer of {data.vocab_size} tokens {problem}. {fix}.") from None


def possible_vocab_size(refusal: Error) -> int | None:
    """The nearest size that would do, if that is what training a tokenizer refused. Only text reaches other hosts."""
    bound = re.search(r"Set data\.vocab_size to at (?:most|least) (\d+)", str(refusal))
    return int(bound[1]) if bound else None


TRAINERS: dict[str, Callable[[list[list[File]], list[File], DataConfig], Tokenizer]] = {
    "char": _train_char,
    "word": _train_word,
    "bpe": _train_sentencepiece,
    "unigram": _train_sentencepiece,
}
