"""Examples that are packed whole: each once an epoch, never parted, and counted if they are too long."""

import collections
import csv
import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
from corpora import as_jsonl, contents, flip, prepared, save, settings, stored
from hypothesis import given, strategies

import gptjax
from gptjax import Error
from gptjax.config import DataConfig
from gptjax.data import TrainLoader, ValidationSet, open_corpus, prepare
from gptjax.data.packing import _patterns, describe
from gptjax.data.preparation import folders, merging
from gptjax.data.shuffling import permute
from gptjax.data.tokenizers.kinds import WordTokenizer
from gptjax.system.files import as_path

pytestmark = pytest.mark.one_version
T, WORDS = 32, 2000
END = WORDS
RELEASED = Path(__file__).parents[1] / "fixtures/0.1.0"


def make_pairs(count, longest=20, seed=0, first=100):
    """Prompts and answers, as ids. Each answer begins with a number of its own."""
    draw = random.Random(seed)

    def some(least):
        return tuple(draw.choices(range(1, 100), k=draw.randint(least, longest // 2)))

    return [(some(1), (first + index, *some(0))) for index in range(count)]


def spelled(ids):
    return "".join(f"{number} " for number in ids)


@pytest.fixture
def corpus_of(tmp_path, small_parts, monkeypatch):
    """Prepares pairs, over several parts and shards, with a tokenizer whose words are their own ids."""
    monkeypatch.setattr(merging, "SHARD_TOKENS", 1000)

    def make(pairs, end=True, val=None, name="pairs", **more):
        WordTokenizer([str(n) for n in range(WORDS)], unk=False, eos=end).save(tmp_path / f"numbers-{end}")
        for file, records in ((name, pairs), ("val", val)):
            if records and not (path := tmp_path / f"{file}.jsonl").exists():
                save(path, "".join(json.dumps({"q": spelled(q), "text": spelled(a)}) + "\n" for q, a in records))
        options = {"prompt_field": "q", "document_masks": True, "tokenizer": str(tmp_path / f"numbers-{end}")}
        options |= {"val_source": str(tmp_path / "val.jsonl")} if val else {"val_fraction": 0.1}
        return prepared(tmp_path / f"{name}.jsonl", **options | more)

    return make


def rows_of(batches):
    """For each row, the prompt and the answer of each example. No scored token can see another example."""
    rows = []
    for batch in batches:
        for inputs, targets, weights, segments in zip(*batch, strict=True):
            assert not weights[segments < 0].any()
            rows.append([])
            for number in np.unique(segments[segments >= 0]):
                seen, wanted, scored = (row[segments == number] for row in (inputs, targets, weights > 0))
                first, count = scored.argmax(), scored.sum()
                assert np.array_equal(seen[first + 1 : first + count], wanted[scored][:-1])
                rows[-1].append((tuple(seen[: first + 1].tolist()), tuple(wanted[scored].tolist())))
    return rows


def epoch(corpus, number=0, window=T, seed=0):
    rows = round(1 / TrainLoader(corpus, context_length=window, batch_size=1, seed=seed).epochs(1))
    return rows_of([TrainLoader(corpus, context_length=window, batch_size=rows, seed=seed).batch(number + 1)])


def validated(corpus, max_tokens=10**9, window=T):
    return rows_of(ValidationSet(corpus, context_length=window, max_tokens=max_tokens).batches(7))


def flat(rows):
    return sorted(example for row in rows for example in row)


def ended(pairs, end=True):
    return sorted((prompt, answer + (END,) * end) for prompt, answer in pairs)


@given(strategies.lists(strategies.integers(0, 60), min_size=1, max_size=40), strategies.integers(0, 30))
def test_patterns_hold_each_example_once_and_no_two_rows_could_be_one(counts, spare):
    window = len(counts) + spare
    patterns, placed = _patterns([0, *counts], window), collections.Counter()
    for room, lengths, rows in patterns:
        assert 0 <= room == window - sum(lengths)
        placed.update(lengths * rows)
    assert [placed[length + 1] for length in range(len(counts))] == counts
    assert sum(rows for room, _, rows in patterns if 2 * room >= window) <= 1


@given(strategies.lists(strategies.integers(1, 300), min_size=1, max_size=5), strategies.integers(0, 2**32))
def test_each_index_is_permuted_as_it_would_be_alone(sizes, seed):
    keys = np.random.default_rng(seed).integers(0, 2**64, (8, len(sizes)), np.uint64)
    together = permute(np.concatenate([*map(np.arange, sizes)]), np.repeat(sizes, sizes), keys.repeat(sizes, axis=1))
    alone = [permute(np.arange(size), size, keys[:, index]) for index, size in enumerate(sizes)]
    assert np.array_equal(together, np.concatenate(alone))


@pytest.mark.parametrize("seed", range(6))
def test_each_epoch_takes_each_example_that_fits_once_and_whole(corpus_of, seed):
    draw, end = random.Random(seed), seed % 2 == 0
    pairs, val = make_pairs(draw.randint(1, 400), 40, seed), make_pairs(30, 40, seed, first=1500)
    corpus, window = corpus_of(pairs, end, val), draw.randint(20, 60)

    def fitting(pairs):
        return [(prompt, answer) for prompt, answer in ended(pairs, end) if len(prompt + answer) <= window]

    assert corpus.packing == "whole"
    for number in (0, 1, 10**6):
        assert flat(epoch(corpus, number, window, seed)) == fitting(pairs)
    assert flat(validated(corpus, window=window)) == fitting(val)


def test_rows_and_neighbours_are_shuffled_in_each_epoch(corpus_of):
    corpus = corpus_of(make_pairs(1200))
    first, second, other = epoch(corpus), epoch(corpus, 1), epoch(corpus, seed=1)

    def neighbours(rows):
        return {(one, two) for row in rows for one in row for two in row if one < two}

    for again in (second, other):
        assert len(neighbours(first) & neighbours(again)) < 0.1 * len(neighbours(first))
    lengths = [[len(prompt + answer) for prompt, answer in row] for row in first]
    assert abs(np.corrcoef(range(len(first)), [*map(max, lengths)])[0, 1]) < 3.5 / len(first) ** 0.5
    falling, rising = (sum(np.sign(row[0] - row[-1]) == sign for row in lengths) for sign in (1, -1))
    assert min(falling, rising) > 0.3 * (falling + rising)


def test_a_batch_depends_on_the_seed_and_the_step_alone(corpus_of):
    corpus = corpus_of(make_pairs(60))
    loader, twin = (TrainLoader(corpus, context_length=T, batch_size=8, seed=3) for _ in range(2))
    for rows in ([6, 1], [0, 1, 2, 3]):  # Two hosts' shares.
        batches = twin.batches(5, np.array(rows))
        for step in range(5, 75, 1):  # Across the ends of epochs, and of what is read at once.
            batch = next(batches)
            if step % 3 == 0:
                assert all(np.array_equal(a, b[rows]) for a, b in zip(batch, loader.batch(step), strict=True))
        batches.close()
    # Runs in progress depend on this order, so a change to it needs a new format version.
    numbers = [answer[0] for row in rows_of([loader.batch(1000)])[:4] for _, answer in row]
    assert numbers == [151, 142, 152, 155, 131, 146, 121, 138]


def test_masks_change_only_the_segments_and_padding_is_as_reported(corpus_of):
    pairs = make_pairs(200)
    masked, plain = (corpus_of(pairs, val=pairs[:5], document_masks=masks) for masks in (True, False))
    rows = len(epoch(masked))
    loader, other = (TrainLoader(corpus, context_length=T, batch_size=rows, seed=0) for corpus in (masked, plain))
    batch, unmasked = loader.batch(1), other.batch(1)
    assert all(map(np.array_equal, batch[:3], unmasked[:3]))
    assert unmasked.segments_BT is None
    share = f"{(batch.segments_BT < 0).mean():.1%}"
    assert loader.notes() == [
        f"200 training examples are packed whole into {rows} rows of 32 tokens, of which {share} is padding."
    ]
    assert loader.warnings() == []


def test_an_answer_without_a_prompt_is_scored_from_its_first_token(corpus_of):
    pairs = [(prompt * (index % 3 > 0), answer) for index, (prompt, answer) in enumerate(make_pairs(90))]
    expected = ended((prompt or (END,), answer) for prompt, answer in pairs)
    assert flat(epoch(corpus_of(pairs, val=pairs[:5]))) == expected


def test_examples_that_are_too_long_are_counted_with_the_length_that_holds_them(corpus_of):
    pairs = [((1,) * length, (100 + length,)) for length in range(1, 41)]  # Of 3 to 42 tokens.
    corpus = corpus_of(pairs, val=[((1,), (2,)), ((1,) * 48, (2,))])
    [warning] = TrainLoader(corpus, context_length=T, batch_size=1, seed=0).warnings()
    assert warning.startswith("10 of 40 training and 1 of 2 validation examples are longer than the window of 32")
    assert "--config.model.context_length=50" in warning
    assert [len(describe(corpus, window)[1]) for window in (1, 49, 50)] == [1, 1, 0]
    assert len(flat(epoch(corpus, window=6))) == 4
    for window, count in ((5, 37), (2, 40)):
        with pytest.raises(Error, match=rf"{count} of 40 training examples .* too few .*context_length=50"):
            TrainLoader(corpus, context_length=window, batch_size=1, seed=0)


def test_validation_needs_an_example_that_fits(corpus_of):
    corpus = corpus_of(make_pairs(20), val=[((1,) * 48, (2,))])
    with pytest.raises(Error, match=r"validation split holds no whole example.*context_length=50"):
        TrainLoader(corpus, context_length=T, batch_size=1, seed=0)


@pytest.mark.parametrize("end", [True, False])
@pytest.mark.parametrize(
    "count, split, limits",
    [
        (300, "hash", {}),
        (300, "hash", {"max_tokens": 1234, "max_val_tokens": 100}),
        (40, "end", {"val_fraction": 0.001}),
        (300, "end", {"val_fraction": 0.0001, "max_tokens": 1234, "max_val_tokens": 100}),
        (300, "source", {"max_tokens": 1234, "max_val_tokens": 100}),
    ],
)
def test_no_split_or_limit_parts_an_example(corpus_of, count, split, limits, end):
    pairs, val = make_pairs(count), make_pairs(50, first=1500) if split == "source" else []
    corpus = corpus_of(pairs, end, val, **limits)
    assert json.loads(Path(corpus.path, "corpus.json").read_text())["split"] == split
    trained, held_out = flat(epoch(corpus)), flat(validated(corpus))
    assert set(trained + held_out) <= set(ended(pairs + val, end))
    assert len(set(trained + held_out)) == (len(trained + held_out) if "max_tokens" in limits else count)
    sizes = [sum(len(prompt + answer) for prompt, answer in each) for each in (trained, held_out)]
    assert sizes == [corpus.train_tokens, corpus.val_tokens]
    if "max_tokens" in limits:
        assert 1234 - 23 < corpus.train_tokens <= 1234
        assert corpus.val_tokens <= 101
        assert corpus.reaches(1234)
    assert not corpus.reaches(10**4)


def test_a_limit_below_one_example_is_refused(corpus_of):
    with pytest.raises(Error, match=r"val split would hold no whole example. Raise data.max_val_tokens"):
        corpus_of(make_pairs(300), max_val_tokens=1)


def test_validation_takes_a_fixed_sample_of_whole_examples_on_any_hosts(corpus_of):
    val = make_pairs(400, first=1500)
    corpus = corpus_of(make_pairs(20), val=val)
    whole, sample = (ValidationSet(corpus, context_length=T, max_tokens=n) for n in (corpus.val_tokens, 10 * T))
    assert (whole.whole, whole.tokens) == (True, sum(len(answer) + 1 for _, answer in val))
    chosen = flat(rows_of(sample.batches(4)))
    assert (sample.whole, sample.tokens) == (False, sum(len(answer) for _, answer in chosen))
    assert set(chosen) < set(ended(val))
    assert sum(map(bool, rows_of(sample.batches(4)))) == 10
    assert flat(rows_of([*sample.batches(6, np.array([0, 2])), *sample.batches(6, np.array([1, 3, 4, 5]))])) == chosen


def test_text_is_a_stream_unless_it_is_to_be_kept_whole(tmp_path):
    documents = [f"{index}{'x' * (index % 19)}" for index in range(200)]
    path, options = save(tmp_path / "a.jsonl", as_jsonl(documents)), {"document_masks": True, "val_fraction": 0.2}
    stream, whole = prepared(path, **options), prepared(path, packing="whole", **options)
    found = open_corpus(stream.path, DataConfig(packing="whole", document_masks=True))
    assert [corpus.packing for corpus in (stream, whole, found)] == ["stream", "whole", "whole"]
    assert describe(stream, T) == ([], [])
    for corpus in (whole, found):
        assert flat(epoch(corpus) + validated(corpus)) == sorted(((256,), (*d.encode(), 256)) for d in documents)
    with pytest.raises(Error, match=r"train split would hold no whole example.*data.packing=stream"):
        prepared(save(tmp_path / "one.txt", "x" * 999), packing="whole")


@pytest.mark.parametrize("start", [0, END])
def test_an_example_begins_with_the_start_token_which_is_never_scored(corpus_of, tmp_path, start):
    pairs, tokenizer = make_pairs(100), WordTokenizer([str(n) for n in range(WORDS)], unk=False, eos=True)
    tokenizer.bound(start, END)
    options = {"source": save(tmp_path / "text.jsonl", as_jsonl([spelled(answer) for _, answer in pairs]))}
    options |= {"val_source": str(options["source"].with_name("val.jsonl")), "document_masks": True}
    corpus_of(pairs, val=pairs[:9])
    paired = prepare(settings(**options | {"source": tmp_path / "pairs.jsonl"}, prompt_field="q"), tokenizer=tokenizer)
    assert flat(epoch(paired)) == ended(((start, *prompt), answer) for prompt, answer in pairs)
    stream, whole = (prepare(settings(**options, packing=p), tokenizer=tokenizer) for p in ("stream", "whole"))
    for corpus in (whole, open_corpus(stream.path, DataConfig(packing="whole", document_masks=True))):
        assert flat(epoch(corpus)) == ended(((start,), answer) for _, answer in pairs)
    windows = ValidationSet(stream, context_length=stream.val_tokens - 1, max_tokens=10**6)
    assert flat(rows_of(windows.batches(1))) == ended(((start,), answer) for _, answer in pairs[:9])
    assert windows.tokens == stream.val_tokens - 9


def test_each_source_of_a_mixture_follows_its_kind(corpus_of, tmp_path):
    pairs, text = make_pairs(100), save(tmp_path / "text.txt", spelled(range(1000, 2000)))
    alone = corpus_of(pairs)
    corpus = corpus_of(pairs, mixture=(str(text), str(tmp_path / "pairs.jsonl")), weights=(1.0, 1.0))
    loader = TrainLoader(corpus, context_length=T, batch_size=2 * len(epoch(alone)), seed=0)
    batch = loader.batch(1)
    assert batch.weights_BT[::2].all()
    assert np.array_equal(batch.targets_BT[::2], batch.inputs_BT[::2, :1] + 1 + np.arange(T))
    assert flat(rows_of([[field[1::2] for field in batch]])) == flat(epoch(alone))
    assert ["of source 1" in note for note in loader.notes()] == [True]
    scored = sum(len(answer) for _, answer in flat(validated(alone))) + len(corpus.validations[0]) - 1
    assert ValidationSet(corpus, context_length=T, max_tokens=10**6).tokens == scored


@pytest.mark.parametrize("end", [True, False])
@pytest.mark.parametrize("held_out, max_tokens, lost", [(None, None, 0), (None, 1234, 1), (1, None, 0), (1.5, None, 1)])
def test_pairs_that_were_prepared_as_a_stream_are_found_and_their_pieces_left_out(
    corpus_of, end, held_out, max_tokens, lost
):
    pairs, limits = [((1, 2, 3), (100 + index, 4, 5)) for index in range(20 if held_out else 300)], {}
    if held_out:  # So many examples, from the end.
        pairs = pairs[:1] * 20
        limits["val_fraction"] = held_out / 20 - 1e-6
    limits["max_tokens"] = max_tokens
    stream = corpus_of(pairs, end, packing="stream", document_masks=False, **limits)
    corpus = open_corpus(stream.path, DataConfig(document_masks=True))
    assert (stream.packing, corpus.packing, stream.fingerprint == corpus.fingerprint) == ("stream", "whole", False)
    found = flat(epoch(corpus) + validated(corpus))
    assert set(found) <= set(ended(pairs, end))
    assert bool(describe(corpus, T)[1]) == bool(lost)
    # Under a limit and without an end token, nothing shows whether the last validation example is whole.
    assert len(found) == (corpus.train_tokens + corpus.val_tokens) // (6 + end) - (not end if max_tokens else lost)


@pytest.mark.slow
def test_a_plan_counts_the_epochs_of_prepared_sources_as_their_mixture_does(corpus_of):
    small, large = (corpus_of(make_pairs(count), name=f"{count}") for count in (100, 300))
    settings = {"data.mixture": [small.path, large.path], "data.weights": [3, 1], "model.context_length": T}
    plan = gptjax.plan(gptjax.load_config("tiny", settings | {"train.steps": 10, "train.batch_size": 8}), "v5e-1")
    assert (plan.epochs, plan.epochs_exact) == (60 / len(epoch(small)), True)


def test_released_pairs_are_whole_in_a_new_run_and_keep_their_batches_in_an_old_one():
    stream, whole = (open_corpus(RELEASED / "words", DataConfig(packing=packing)) for packing in ("stream", None))
    batch = TrainLoader(stream, context_length=8, batch_size=2, seed=0).batch(7)
    assert batch.inputs_BT.tolist() == [[1, 22, 10, 7, 9, 23, 2, 22], [8, *[22] * 7]]  # As that release gave them.
    assert batch.weights_BT.tolist() == [[1, 1, 1, 1, 1, 0, 0, 1], [1] * 8]
    assert whole.packing == "whole"
    masked = open_corpus(RELEASED / "words", DataConfig(document_masks=True))
    ids = stored(masked, "train")
    examples = np.split(ids, np.flatnonzero(ids == masked.tokenizer.eos_id) + 1)[:-1]
    expected = [(tuple(each[each >= 2**31] - 2**31), tuple(each[each < 2**31])) for each in examples]
    assert flat(epoch(masked, window=40)) == sorted(expected)


@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-4])])
def test_damaged_lengths_are_noticed_and_mended(corpus_of, tmp_path, monkeypatch, harm):
    monkeypatch.setattr(folders, "_QUICK_BYTES", 0)
    folder = Path(corpus_of(make_pairs(100), out=tmp_path / "out").path)
    before = contents(folder)
    harm(folder / "train-lengths.tokens")
    with pytest.raises(Error, match=r"train-lengths.tokens is (damaged|missing or cut short)"):
        epoch(open_corpus(folder))
    corpus_of(make_pairs(100), out=folder)
    assert contents(folder) == before


def test_a_kill_while_the_shards_are_written_changes_nothing(corpus_of, tmp_path, monkeypatch):
    pairs, write = make_pairs(400), merging.write_atomic

    def killed(path, content):
        if path.name == "train-000003.tokens":
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(merging, "write_atomic", killed)
        corpus_of(pairs, out=tmp_path / "killed", max_tokens=4321)
    assert not (tmp_path / "killed/parts/train/0000000-0000000.npz").exists()
    for name in ("killed", "unbroken"):
        corpus_of(pairs, out=tmp_path / name, max_tokens=4321)
    assert contents(tmp_path / "killed") == contents(tmp_path / "unbroken")


def test_a_copy_on_a_bucket_packs_alike_without_reading_its_shards_first(corpus_of, bucket):
    local = corpus_of(make_pairs(200))
    copied = prepare(settings(local.path, tokenizer="bpe", document_masks=True), out=f"{bucket}/data")
    assert (copied.fingerprint, epoch(copied)) == (local.fingerprint, epoch(local))
    for thread in threading.enumerate():
        if thread.name == "gptjax-shards":
            thread.join()
    as_path(f"{bucket}/data/train-000000.tokens").write_bytes(bytes(4000))
    assert describe(open_corpus(copied.path), T) == describe(local, T)


@pytest.mark.slow
def test_e2e_leaves_little_padding(data_file):
    path = data_file("e2e_dev.csv")
    fields = {"source": path, "prompt_field": "mr", "text_field": "ref", "document_masks": True}
    corpus = gptjax.prepare(gptjax.load_config("tiny", {f"data.{key}": value for key, value in fields.items()}))
    batch = TrainLoader(corpus, context_length=256, batch_size=512, seed=0).batch(1)
    assert (batch.segments_BT < 0).mean() < 0.1
    found = flat(epoch(corpus, window=256) + validated(corpus, window=256))
    with open(path, encoding="utf-8", newline="") as file:
        expected = sorted(row["mr"] + row["ref"] for row in csv.DictReader(file))
    assert sorted(corpus.tokenizer.decode(list(prompt + answer)) for prompt, answer in found) == expected
