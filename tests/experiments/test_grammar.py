"""The grammar study's reader, judge and intervals."""

import hashlib
import json
import zipfile

import numpy as np
import pytest
from small_models import next_log_probs, random_text, small_model

import gptjax
from experiments import study, wikitext
from experiments.grammar import blimp
from experiments.grammar.blimp import Pair


def records(paradigm, phenomenon="binding"):
    rows = [{"sentence_good": f"g{n}", "sentence_bad": f"b{n}", "UID": paradigm} for n in range(4)]
    return "".join(json.dumps(row | {"linguistics_term": phenomenon, "pairID": "0"}) + "\n" for row in rows)


def test_the_archive_a_folder_and_a_file_read_alike(tmp_path):
    files = {"a.jsonl": records("a"), "b.jsonl": records("b", "s-selection")}
    (tmp_path / "data").mkdir()
    with zipfile.ZipFile(tmp_path / "home.zip", "w") as archive:
        archive.writestr("blimp-master/raw_results/gpt2.jsonl", "{}")
        for name, text in files.items():
            archive.writestr(f"blimp-master/data/{name}", text)
            (tmp_path / "data" / name).write_text(text)
    (tmp_path / "windows.jsonl").write_text("".join(files.values()) + "\n", "utf-8-sig", newline="\r\n")
    fetched = study.download((tmp_path / "home.zip").as_uri(), tmp_path / "blimp.zip")
    kinds = ("a", "binding"), ("b", "argument_structure")
    for path in (fetched, tmp_path / "data", tmp_path / "windows.jsonl"):
        assert blimp.read(path, 3) == [Pair(f"g{n}", f"b{n}", *kind) for kind in kinds for n in range(3)]


@pytest.mark.parametrize(("text", "message"), [("", "2 pairs"), ("[1]\n", "Line 1"), (records("a") + "{", "Line 5")])
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "pairs.jsonl").write_text(text)
    with pytest.raises(gptjax.Error, match=message):
        blimp.read(tmp_path / "pairs.jsonl", 15)


def test_a_failed_or_altered_download_leaves_nothing(tmp_path):
    home, copy = tmp_path / "home", tmp_path / "copy"
    with pytest.raises(gptjax.Error, match="Cannot download"):
        study.download(home.as_uri(), copy)
    home.write_text("altered")
    with pytest.raises(gptjax.Error, match="not the file"):
        study.download(home.as_uri(), copy, hashlib.sha256(b"text").hexdigest())
    assert not copy.exists()


def test_whole_sentences_are_compared_and_a_tie_counts_half():
    def log_prob(text):
        tokens = lm.tokenizer.encode("\n" + text)
        return next_log_probs(lm, tokens[:-1])[np.arange(len(text)), tokens[1:]].sum()

    lm = small_model()
    pairs = [Pair(random_text(n % 3 + 1, n), random_text(n % 3 + 1, n + 50), "", "") for n in range(12)]
    expected = [log_prob(pair.good) > log_prob(pair.bad) for pair in pairs]
    assert 0 < sum(expected) < len(pairs)
    assert blimp.judge(lm, [*pairs, Pair("a", "a", "", "")]).tolist() == [*expected, 0.5]


def test_the_interval_covers_the_truth_95_times_in_100():
    random = np.random.default_rng(0)
    truth = random.beta(0.7, 0.5, size=30)
    pairs = [Pair("", "", str(paradigm), "") for paradigm in range(30) for _ in range(15)]
    estimates = [blimp.estimate(random.binomial(1, truth.repeat(15)), pairs) for _ in range(400)]
    assert 0.92 < np.mean([abs(mean - truth.mean()) < half for mean, half in estimates]) < 0.98


def test_wikitext_is_spaced_as_people_write():
    text = "It 's a well @-@ known \" <unk> song \" ( 1 @,@ 200 copies ) , no ? They didn 't pay $ 3 @.@ 5 ."
    assert wikitext.sentences(text) == ['It\'s a well-known "_ song" (1,200 copies), no?', "They didn't pay $3.5."]


@pytest.mark.optimized
@pytest.mark.slow
def test_gpt2_scores_as_in_transformers(data_file):
    pairs = blimp.read(data_file("blimp_sample.jsonl"), 15)
    accuracy, _ = blimp.estimate(blimp.judge(gptjax.load("openai-community/gpt2"), pairs), pairs)
    assert accuracy == pytest.approx(0.8348, abs=5e-5)  # From transformers 5.27.1, in float32.
