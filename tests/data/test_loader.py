"""Training batches and validation windows."""

import dataclasses
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from corpora import as_jsonl, prepared, save
from hypothesis import given, strategies

from gptjax import Error
from gptjax.data import TrainLoader, ValidationSet
from gptjax.data.loader import permute
from gptjax.data.shards import Tokens
from gptjax.data.tokenizers.kinds import WordTokenizer

T = 16


@pytest.fixture
def counting(tmp_path, small_parts):
    """Makes corpora whose tokens count up, so that each says where it stands."""
    WordTokenizer([str(n) for n in range(30_000)], unk=False, eos=False).save(tmp_path / "numbers")

    def make(*spans, **more):
        paths = [str(save(tmp_path / f"{span.start}.bin", np.array(span, "<u2").tobytes())) for span in spans]
        mixture = tuple(paths) if len(paths) > 1 else ()
        return prepared(paths[0], mixture=mixture, tokenizer=str(tmp_path / "numbers"), val_fraction=0.2, **more)

    return make


def starts(loader, steps):
    return np.concatenate([loader.batch(step).inputs_BT[:, 0] for step in steps])


@given(strategies.integers(1, 3000), strategies.integers(0, 2**32))
def test_permute_is_a_permutation(size, seed):
    keys = np.random.default_rng(seed).integers(0, 2**64, 8, np.uint64)
    assert np.array_equal(np.sort(permute(np.arange(size), size, keys)), np.arange(size))


def test_each_window_comes_once_an_epoch_shuffled_across_shards(counting):
    corpus = counting(range(25_002))  # 20,001 training tokens make 1,250 windows, in three shards.
    loader = TrainLoader(corpus, context_length=T, batch_size=125, seed=0)
    for step in range(1, 31):
        batch = loader.batch(step)
        assert np.array_equal(batch.inputs_BT, batch.inputs_BT[:, :1] + np.arange(T))
        assert np.array_equal(batch.targets_BT, batch.inputs_BT + 1)
        assert batch.weights_BT.all()
        assert batch.targets_BT.max() <= 20_000
    drawn = starts(loader, range(1, 31))
    first, second, third = drawn[:1250], drawn[1250:2499], drawn[2499:3748]
    assert sorted(first) == list(range(0, 20_000, T))
    assert set(np.diff(np.sort(second))) == set(np.diff(np.sort(third))) == {T}
    for one, other in [(first, np.arange(1250)), (first[:-1], first[1:]), (first[:-1], second), (second, third)]:
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.1  # 3.5 standard deviations.
    assert (loader.epochs(10), loader.epochs(25)) == (1, 2.5)


def test_a_batch_depends_on_the_seed_and_the_step_alone(counting):
    corpus = counting(range(2000))
    loader, twin, other = (TrainLoader(corpus, context_length=T, batch_size=8, seed=seed) for seed in (0, 0, 1))
    batches = twin.batches(11, rows=np.array([6, 1]))
    for step in range(11, 150):  # Across the ends of epochs, and of what is read at once.
        assert np.array_equal(next(batches).inputs_BT, loader.batch(step).inputs_BT[[6, 1]])
    batches.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gptjax-loader")]
    assert not np.array_equal(starts(other, [1]), starts(loader, [1]))
    # Runs in progress depend on this order, so a change to it needs a new format version.
    assert starts(loader, [1, 1000]).tolist() == [
        352,
        176,
        608,
        752,
        1568,
        1136,
        128,
        848,
        403,
        1011,
        1059,
        563,
        83,
        131,
        419,
        387,
    ]


def test_a_mixture_follows_its_weights_in_every_batch(counting):
    corpus = counting(range(10_000), range(20_000, 21_002), weights=(3.0, 1.0))
    loader = TrainLoader(corpus, context_length=T, batch_size=8, seed=0)
    drawn = starts(loader, range(1, 26)).reshape(25, 8)
    assert ((drawn >= 20_000).sum(axis=1) == 2).all()
    assert sorted(drawn[drawn >= 20_000]) == list(range(20_000, 20_800, T))
    assert loader.epochs(25) == 1
    assert counting(range(9000), range(20_000, 21_000)).weights == (0.9, 0.1)


def test_document_masks_number_the_documents_of_a_window(tmp_path):
    path = save(tmp_path / "a.jsonl", as_jsonl([letter * (1 + n % 5) for n, letter in enumerate("abcdefghijklm" * 20)]))
    options = {"val_source": str(save(tmp_path / "val.txt", "z" * 40))}
    plain, masked = prepared(path, **options), prepared(path, document_masks=True, **options)
    assert plain.fingerprint != masked.fingerprint
    assert TrainLoader(plain, context_length=T, batch_size=4, seed=0).batch(1).segments_BT is None
    batch = TrainLoader(masked, context_length=T, batch_size=32, seed=0).batch(1)
    for inputs, targets, segments in zip(batch.inputs_BT, batch.targets_BT, batch.segments_BT, strict=True):
        letters = np.where(inputs == 256, targets, inputs)  # An end token opens the next document.
        assert np.array_equal(segments[:, None] == segments, letters[:, None] == letters)


def test_only_answers_and_their_end_are_scored(tmp_path):
    pairs = [{"question": "Q" * (1 + n % 7), "answer": f"a{n}"} for n in range(300)]
    path = save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, pairs)))
    corpus = prepared(path, prompt_field="question", val_fraction=0.2, packing="stream")
    validation = ValidationSet(corpus, context_length=T, max_tokens=10_000)
    batch = TrainLoader(corpus, context_length=T, batch_size=64, seed=0).batch(1)
    assert np.array_equal(batch.weights_BT, batch.targets_BT != ord("Q"))
    assert ord("Q") in batch.inputs_BT
    text = corpus.tokenizer.decode(corpus.validation.read(np.array([0]), corpus.val_tokens)[0] & 0xFFFF)
    assert validation.tokens == corpus.val_tokens - text.count("Q")


def scored(validation, batch_size, rows=None):
    batches = list(validation.batches(batch_size, rows))
    assert len({batch.inputs_BT.shape for batch in batches}) == 1
    return np.concatenate([batch.targets_BT[batch.weights_BT > 0] for batch in batches]).tolist()


def test_validation_scores_the_whole_split_once_or_a_spread_of_it(counting):
    corpus = counting(range(5000))
    whole, spread = (ValidationSet(corpus, context_length=T, max_tokens=n) for n in (999, 170))
    assert (whole.whole, whole.tokens, spread.whole, spread.tokens) == (True, 999, False, 160)
    assert scored(whole, 5) == scored(whole, 100) == list(range(4001, 5000))
    assert sorted(scored(whole, 4, np.array([0, 2])) + scored(whole, 4, np.array([1, 3]))) == scored(whole, 4)
    targets = scored(spread, 3)
    assert len(set(targets)) == 160
    assert targets[0] == 4001
    assert targets[-1] > 4850


def test_a_split_shorter_than_a_window_names_sizes_that_work(tmp_path):
    path = save(tmp_path / "a.txt", "x" * 2999)
    with pytest.raises(Error, match=r"validation split has 30 tokens.*at most 29, or raise data.val_fraction to 0.022"):
        TrainLoader(prepared(path), context_length=64, batch_size=1, seed=0)
    for corpus, length in [(prepared(path), 29), (prepared(path, val_fraction=0.022), 64)]:
        assert TrainLoader(corpus, context_length=length, batch_size=1, seed=0).batch(1).weights_BT.sum() == length
    apart = prepared(path, val_source=str(save(tmp_path / "b.txt", "y" * 20)))
    with pytest.raises(Error, match=r"validation split has 21 tokens.*at most 20, or give it more text"):
        TrainLoader(apart, context_length=64, batch_size=1, seed=0)
    with pytest.raises(Error, match=r"training split has 2,970 tokens.*at most 2969"):
        TrainLoader(prepared(path), context_length=4096, batch_size=1, seed=0)


def test_places_in_a_trillion_tokens_do_not_overflow(counting):
    class Trillion:
        def __len__(self):
            return 10**12

        def read(self, starts_B, length):
            places.extend(starts_B.tolist())
            return np.zeros((len(starts_B), length), np.uint32)

    places = []
    corpus = dataclasses.replace(counting(range(20_000)), sources=(Trillion(),))
    TrainLoader(corpus, context_length=1024, batch_size=4096, seed=0).batch(10**7)
    assert len(set(places)) == 4096
    assert 0 <= min(places) < 10**10
    assert 0.99e12 < max(places) < 10**12 - 1024


def test_the_data_layer_does_not_import_jax():
    script = "import sys, gptjax.data; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.one_version
def test_a_mixtures_sources_share_the_validation_tokens_and_count_by_weight(counting):
    one, small, large = counting(range(5000)), counting(range(100, 300)), counting(range(10_000, 15_000))

    def mixture(*splits):
        corpus = dataclasses.replace(one, validations=splits, weights=(0.5, 0.3, 0.2))
        return ValidationSet(corpus, context_length=T, max_tokens=39 + 20 * T)

    def sums(batches):
        """A token costs its own id."""
        targets = np.concatenate([batch.targets_BT[batch.weights_BT > 0] for batch in batches])
        return np.array([targets.sum(), len(targets), len(targets)], float)

    figures = mixture(one.validation, small.validation, large.validation).score(sums, 4)
    assert (figures.tokens, figures.loss_by_source[1]) == (39 + 20 * T, 280)
    assert figures.loss_by_source == pytest.approx([4500, 280, 14_500], abs=60)
    assert figures.loss == pytest.approx(np.dot(figures.loss_by_source, (0.5, 0.3, 0.2)))
    shared = mixture(*[small.validation] * 3).score(sums, 4)
    assert (shared.loss, shared.tokens, shared.loss_by_source) == (pytest.approx(280), 39, None)
    lacking = mixture(small.validation, Tokens([]), small.validation)
    assert lacking.score(sums, 4)[::4] == (pytest.approx(280), [280, None, 280])
    assert "Source 1 of the mixture has 30% of the weight, but 0 tokens" in lacking.doubts()[1]
