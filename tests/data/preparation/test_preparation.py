"""`prepare`: splits, limits, shares, kills, mixtures and the folders it writes."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from corpora import as_csv, as_jsonl, contents, prepared, prose, save, stored, texts

from gptjax import Error
from gptjax.data import open_corpus
from gptjax.data.preparation import folders, merging, parts
from gptjax.data.preparation import source as preparation
from gptjax.main import main

DOCUMENTS = prose(300)


@pytest.fixture
def source(tmp_path, small_parts):
    """Files of several formats and sizes, which make three groups, a dozen parts and a few shards."""
    folder = tmp_path / "source"
    save(folder / "a.jsonl", as_jsonl([*DOCUMENTS[:150], ""]))
    save(folder / "b.txt", "\n".join(DOCUMENTS[150:200]))
    save(folder / "c.csv", as_csv(DOCUMENTS[200:290]))
    save(folder / "d.jsonl", as_jsonl(DOCUMENTS[290:]))
    return folder


def test_one_text_validates_on_its_end(tmp_path, small_parts):
    text = "\n".join(DOCUMENTS)[:20_000]
    corpus = prepared(save(tmp_path / "a.txt", text), tokenizer="char", val_fraction=0.1)
    assert corpus.tokenizer.decode(stored(corpus, "train")) == text[:18_000]
    assert corpus.tokenizer.decode(stored(corpus, "val")) == text[18_000:]


def test_documents_split_by_content_so_that_duplicates_do_not_leak(tmp_path, small_parts):
    corpus = prepared(save(tmp_path / "a.jsonl", as_jsonl(DOCUMENTS * 2)), val_fraction=0.2)
    train, val = texts(corpus, "train"), texts(corpus, "val")
    assert sorted(train + val) == sorted(DOCUMENTS * 2)
    assert not set(train) & set(val)
    assert 0.13 < len(val) / 600 < 0.27  # Three standard deviations.
    backwards = prepared(save(tmp_path / "b.jsonl", as_jsonl(DOCUMENTS[::-1])), val_fraction=0.2)
    assert set(texts(backwards, "val")) == set(val)


def test_a_few_documents_still_get_a_validation_split(tmp_path):
    corpus = prepared(save(tmp_path / "a.jsonl", as_jsonl(["a" * 499, "b" * 499])))
    assert (corpus.train_tokens, corpus.val_tokens) == (990, 10)


def test_a_validation_source_is_kept_out_of_training(tmp_path):
    save(tmp_path / "train.jsonl", as_jsonl(DOCUMENTS[:20]))
    held_out = save(tmp_path / "valid.txt", "Ünseen")
    corpus = prepared(tmp_path, tokenizer="char", val_source=str(held_out))
    assert (texts(corpus, "train"), texts(corpus, "val")) == (DOCUMENTS[:20], ["Ünseen"])
    assert prepared(tmp_path, val_source=str(held_out), max_val_tokens=3).val_tokens == 4  # The first isn't scored.


@pytest.mark.parametrize("tokenizer", ["byte", "char"])
def test_max_tokens_gives_the_start_of_the_whole(source, tokenizer):
    whole, start = (prepared(source, tokenizer=tokenizer, val_fraction=0.1, max_tokens=n) for n in (None, 12_345))
    assert start.train_tokens == 12_345
    assert "".join(texts(whole, "train")).startswith("".join(texts(start, "train")))
    assert start.documents < whole.documents / 2


def test_a_broken_record_beyond_max_tokens_is_never_met(tmp_path, small_parts):
    path = save(tmp_path / "a.jsonl", as_jsonl(DOCUMENTS[:60]) + "{broken")
    assert prepared(path, max_tokens=1000, workers=8).train_tokens == 1000


@pytest.mark.parametrize(
    ("count", "options"),
    [(2, {}), (3, {"tokenizer": "bpe", "vocab_size": 400}), (7, {}), (4, {"max_tokens": 31_000}), (40, {})],
)
def test_any_number_of_shares_in_any_order_gives_the_same_bytes(source, tmp_path, count, options):
    prepared(source, tmp_path / "alone", val_fraction=0.1, **options)
    order = random.Random(count).sample(range(count), count)
    done = [prepared(source, tmp_path / "shared", (i, count), val_fraction=0.1, **options).complete for i in order]
    assert not done[0]
    assert done[-1]
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")


def test_shares_divide_the_work(source, tmp_path):
    whole = prepared(source).tokens
    assert 0.25 < prepared(source, tmp_path / "out", (0, 3)).tokens / whole < 0.55


@pytest.mark.parametrize("shares", [[(0, 3), (1, 3), (2, 3)], [None] * 3], ids=["shares", "the same command"])
def test_processes_may_run_at_once(source, tmp_path, shares):
    prepared(source, tmp_path / "alone")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda share: prepared(source, tmp_path / "shared", share), shares))
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")


class Killed(BaseException):
    pass


def kill_at_write(patch, number):
    """Ends the work just before its n-th write of a part, a shard or the manifest. Returns the paths written."""
    written = []

    def guard(write):
        def guarded(path, *rest):
            if len(written) == number:
                raise Killed
            written.append(path.name)
            write(path, *rest)

        return guarded

    for module, name in [(parts, "write_atomic"), (parts, "write_sealed"), (merging, "write_atomic")]:
        patch.setattr(module, name, guard(getattr(module, name)))
    patch.setattr(preparation, "write_sealed", guard(preparation.write_sealed))
    return written


@pytest.mark.parametrize("options", [{"val_fraction": 0.1}, {"val_fraction": 1e-4, "max_tokens": 25_000}])
def test_a_kill_at_any_write_loses_only_the_part_in_hand(source, tmp_path, options):
    with pytest.MonkeyPatch.context() as patch:
        writes = kill_at_write(patch, None)
        prepared(source, tmp_path / "unbroken", **options)
    for number in [*range(0, len(writes) - 8, 5), *range(len(writes) - 8, len(writes))]:
        out = tmp_path / f"killed-{number}"
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
            kill_at_write(patch, number)
            prepared(source, out, **options)
        for attempt in (open_corpus, prepared):
            with pytest.raises(Error, match="only partly prepared"):
                attempt(out)
        with pytest.MonkeyPatch.context() as patch:
            again = kill_at_write(patch, None)
            prepared(source, out, **options)
        assert len(again) <= len(writes) - number + 1
        assert contents(out) == contents(tmp_path / "unbroken")


def test_a_stray_file_that_appears_after_a_kill_changes_no_token(source, tmp_path):
    expected = prepared(source).fingerprint
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at_write(patch, 6)
        prepared(source, tmp_path / "out")
    for number in range(9):
        save(source / f".hidden{number}", "x")
    save(source / "0.bin", bytes(30_000))
    assert prepared(source, tmp_path / "out").fingerprint == expected


@pytest.mark.slow
def test_the_command_continues_after_sigkill(tmp_path):
    source = save(tmp_path / "a.jsonl", as_jsonl(prose(200, words=1000)) * 100)
    out = tmp_path / "out"
    flags = ["--config=tiny", f"--config.data.source={source}", "--config.data.tokenizer=byte"]
    process = subprocess.Popen([sys.executable, "-m", "gptjax.main", "prepare", *flags, f"--out={out}"])
    while not list(out.glob("parts/train/*.json")) and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert not (out / "corpus.json").exists()
    assert main(["prepare", *flags, f"--out={out}"]) == main(["prepare", *flags, f"--out={tmp_path / 'whole'}"]) == 0
    assert contents(out) == contents(tmp_path / "whole")


def test_a_source_that_changes_during_the_work_is_refused(source, tmp_path, monkeypatch):
    original, expected = (source / "d.jsonl").read_bytes(), prepared(source).fingerprint
    with monkeypatch.context() as patch, pytest.raises(Error, match=r"d\.jsonl changed while"):
        patch.setattr(preparation, "probe", lambda *_: save(source / "d.jsonl", as_jsonl(["other"])) and [])
        prepared(source, tmp_path / "out")
    save(source / "d.jsonl", original)
    assert prepared(source, tmp_path / "out").fingerprint == expected


def test_a_folder_that_holds_anything_else_is_left_alone(source, tmp_path):
    prepared(source, tmp_path / "out")
    before = contents(tmp_path)
    for out, message in [(tmp_path / "out", "another source"), (source, "not empty"), (source / "b.txt", "is a file")]:
        with pytest.raises(Error, match=message):
            prepared(source / "a.jsonl", out)
    assert contents(tmp_path) == before


def test_the_corrected_command_may_use_the_same_folder(tmp_path):
    path = save(tmp_path / "a.jsonl", as_jsonl(DOCUMENTS) + "{broken")
    with pytest.raises(Error, match="line 301"):
        prepared(path, tmp_path / "out")
    assert prepared(path, tmp_path / "out", skip_broken=True).documents == 300


def test_the_output_may_lie_inside_the_source(source):
    assert prepared(source, source / "out").fingerprint == prepared(source, source / "out").fingerprint


def test_a_full_disk_gets_a_message(source, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(parts, "write_atomic", fail)
    with pytest.raises(Error, match=r"No space left.*GPTJAX_CACHE"):
        prepared(source)


def test_a_prepared_folder_is_a_source_wherever_it_is_moved(source, tmp_path):
    first = prepared(source, tmp_path / "out", tokenizer="char")
    source.rename(tmp_path / "gone")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    corpus = prepared(moved, out=tmp_path / "run/data", tokenizer="char")
    assert (corpus.fingerprint, corpus.path) == (first.fingerprint, str(moved))
    assert not (tmp_path / "run").exists()


def test_a_prepared_folder_on_another_disk_is_copied_only_if_that_is_cheap(source, tmp_path, monkeypatch):
    first = prepared(source, tmp_path / "out")
    monkeypatch.setattr(folders, "_device", lambda path: "out" in os.fspath(path).split("/"))
    copy = prepared(first.path, out=tmp_path / "run")
    assert (copy.fingerprint, copy.path) == (first.fingerprint, str(tmp_path / "run"))
    monkeypatch.setattr(folders, "_CHEAP_COPY_BYTES", 1000)
    assert prepared(first.path, out=tmp_path / "other").path == first.path


def test_a_damaged_or_newer_corpus_is_refused(source, tmp_path):
    prepared(source, out := tmp_path / "out")
    os.truncate(out / "train-000001.tokens", 100)
    with pytest.raises(Error, match=r"train-000001\.tokens is missing or cut short"):
        open_corpus(out)
    save(out / "corpus.json", json.dumps({"format_version": 2}))
    with pytest.raises(Error, match="Upgrade gptjax"):
        open_corpus(out)


def test_a_mixture_shares_one_tokenizer_and_survives_a_move(tmp_path, small_parts):
    names = [str(save(tmp_path / f"{a}.jsonl", as_jsonl([f"{a * 99}{n}" for n in range(99)]))) for a in "xy"]
    options = {"mixture": tuple(names), "tokenizer": "char", "weights": (3.0, 1.0), "val_fraction": 0.1}
    corpus = prepared("unused", tmp_path / "out", **options)
    assert (corpus.tokenizer.characters, corpus.weights, corpus.documents) == ("0123456789xy", (0.75, 0.25), 198)
    assert open_corpus((tmp_path / "out").rename(tmp_path / "moved")).fingerprint == corpus.fingerprint
    assert prepared("unused", **options).fingerprint == corpus.fingerprint
    assert prepared("unused", **options | {"weights": (1.0, 1.0)}).fingerprint != corpus.fingerprint
    assert [len(tokens) for tokens in prepared("unused", max_tokens=4000, **options).sources] == [3000, 1000]
    assert [prepared("unused", tmp_path / "shared", (i, 2), **options).complete for i in (1, 0)] == [False, True]
    assert contents(tmp_path / "shared") == contents(tmp_path / "moved")


def test_a_mixture_takes_the_tokenizer_of_a_prepared_source(source, tmp_path):
    first, other = prepared(source, tokenizer="bpe", vocab_size=400), prepared(source)
    mixed = prepared("unused", tmp_path / "out", mixture=(str(source / "b.txt"), first.path), tokenizer="bpe")
    assert mixed.tokenizer.fingerprint == first.tokenizer.fingerprint
    assert np.array_equal(mixed.sources[1].read(np.array([0]), 50)[0], stored(first, "train")[:50])
    with pytest.raises(Error, match="another tokenizer"):
        prepared("unused", mixture=(first.path, other.path), tokenizer="bpe")


def test_the_command_prints_a_summary(tmp_path, capsys):
    path = save(tmp_path / "a.jsonl", as_jsonl(["é" * 50, "", "b" * 98]))
    flags = ["prepare", "--config=tiny", f"--config.data.source={path}", "--config.data.tokenizer=byte"]
    assert main([*flags, "--config.data.val_fraction=0.05", f"--out={tmp_path / 'out'}", "--json"]) == 0
    printed = capsys.readouterr()
    expected = {"documents": 2, "bytes": 198, "train_tokens": 190, "val_tokens": 10, "vocab_size": 257}
    assert json.loads(printed.out).items() >= (expected | {"path": str(tmp_path / "out")}).items()
    assert "0.99 bytes per token" in printed.err
    assert f"Skipped 1 as empty: {path}, line 2" in printed.err
    assert main([*flags, "--shard=2/2"]) == 2
    assert "0 to N-1" in capsys.readouterr().err
