"""The quick version of each study, run as its README says."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from small_models import CLASSIC, stored_model

from experiments.e2e.__main__ import bleu, references_in
from experiments.mup.__main__ import best_rate, growth
from gptjax.data.tokenizers.kinds import ByteTokenizer
from gptjax.storage.models import export_model

ROOT = Path(__file__).parents[2]


def command(name, *flags):
    return subprocess.run(
        [sys.executable, "-m", f"experiments.{name}", *flags], cwd=ROOT, capture_output=True, text=True
    )


def quick(name, workdir, *flags):
    done = command(name, "--quick", f"--workdir={workdir}", *flags)
    assert done.returncode == 0, done.stderr
    assert "| --- |" in done.stdout and (workdir / "plot.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((workdir / "results.json").read_text())


@pytest.mark.slow
def test_equations(tmp_path):
    final = quick("equations", tmp_path)["final"]
    assert final["seen"]["name"]["right"] >= 0.7 * final["seen"]["name"]["of"]
    answers = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text("utf-8").splitlines()]
    corpus = [json.loads(line)["text"] for line in (tmp_path / "corpus.jsonl").read_text().splitlines()]
    assert {each["forms"] for each in answers} == {"seen", "held out"}
    for each in answers:
        if each["asked"] == "name":
            assert any(line.startswith(each["prompt"]) for line in corpus) == (each["forms"] == "seen")


@pytest.mark.slow
def test_grammar(tmp_path, data_file):
    for name in ("blimp_sample.jsonl", "wikitext2_valid.txt", "wikitext2_test.txt"):
        data_file(name)
    # Real grammar takes minutes to learn, but a model soon prefers a sentence to its words in reverse.
    with (tmp_path / "pairs.jsonl").open("w") as file:
        for pair in map(json.loads, data_file("blimp_sample.jsonl").read_text().splitlines()):
            first, *middle, last = pair["sentence_good"].split()
            print(json.dumps(pair | {"sentence_bad": " ".join([first, last, *reversed(middle)])}), file=file)
    results = quick("grammar", tmp_path, f"--blimp={tmp_path / 'pairs.jsonl'}", "--pairs=5")
    assert results["pairs"] == 67 * 5 and len(results["models"]["trained"]) == 1 + 12
    assert 0.35 < results["models"]["untrained"]["all"][0] < 0.65
    gain, half = results["gain"]
    assert gain - half > 0.2


@pytest.mark.slow
def test_masked_words(tmp_path, data_file):
    for name in ("wikitext2_valid.txt", "wikitext2_test.txt"):
        data_file(name)
    results = quick("masked_words", tmp_path, "--fill=It was one ___ the first .")
    (right,) = results["curves"]["two-way attention"].values()
    assert 1.2 * results["baselines"]["the commonest word"] < right < 0.6 * results["blanks"]  # More would be a leak.
    assert results["filled"] == ["It was one [of] the first ."]


@pytest.mark.slow
def test_mup(tmp_path, data_file):
    data_file("tiny_shakespeare.txt")
    results = quick("mup", tmp_path)
    standard, mup = results["coordinates"]["adamw"].values()
    for part in ("attention", "mlp", "logits"):
        assert standard["256"][part] > 3 * standard["64"][part]
        assert 0.7 < mup["256"][part] / mup["64"][part] < 1.4
    losses = [loss for rule in results["losses"].values() for seeds in rule["128"].values() for loss in seeds]
    assert len(set(losses)) == 2 and max(losses) < np.log(65) - 0.5


def test_the_best_rate_is_the_low_point_unless_the_grid_misses_it():
    rates = [1, 2, 4, 8, 16]
    assert best_rate(rates, [np.log(rate / 5) ** 2 for rate in rates]) == pytest.approx(5)
    assert best_rate(rates, [3, 2, 1, None, None]) == 4
    assert best_rate(rates, [5, 4, 3, 2, 1]) is None


def test_growth_is_the_exponent():
    assert growth({width: {"mlp": 3 * width**1.5} for width in (64, 128, 256)}, "mlp") == pytest.approx(1.5)


@pytest.mark.one_version
@pytest.mark.parametrize(
    ("flag", "message"),
    [("--config.train.stepz=3", "train.steps"), ("--config.data.source=a", "itself"), ("--quik", "unrecognized")],
)
def test_a_mistake_gets_one_message(tmp_path, flag, message):
    done = command("equations", f"--workdir={tmp_path}", flag)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_gone_wrong(tmp_path, data_file):
    for name in ("wikitext2_valid.txt", "wikitext2_test.txt"):
        data_file(name)
    results = quick("gone_wrong", tmp_path)
    trunk, fixed = (results["rate"]["runs"][name] for name in ("trunk", "qk_norm"))
    assert fixed["val_loss"][-1][1] < trunk["val_loss"][-1][1] - 0.2
    assert fixed["logit"][-1][1] <= np.sqrt(16) + 1e-3 < trunk["logit"][-1][1] / 100  # Normed heads 16 wide.
    junk = results["junk"]
    (first, last), (place,) = junk["planted"], junk["row"]["found_in"]
    assert first <= int(place.rpartition(" ")[2]) <= last
    assert set(junk["skipped_steps"][0]) & set(junk["steps_with_junk"][0])


@pytest.mark.slow
def test_e2e_gives_peft_the_same_examples_and_rates(tmp_path, data_file):
    for name in ("e2e_dev.csv", "e2e_test.csv"):
        data_file(name)
    small = stored_model(CLASSIC, ByteTokenizer(), d_model=32, context_length=640, qkv_bias=True)
    flags = [f"--config.train.init_from={export_model(small, tmp_path / 'base', 'hf').path}", "--config.train.steps=12"]
    models = quick("e2e", tmp_path / "study", *flags, "--config.train.final_eval_tokens=2048")["models"]
    ours, theirs = models["LoRA"]["losses"], models["peft"]["losses"]
    assert ours[0] == pytest.approx(theirs[0], abs=1e-4)  # After it, the factors' random starts differ.
    assert ours == pytest.approx(theirs, abs=0.15) and ours[-1] < ours[0] - 0.5


@pytest.mark.slow
def test_e2es_bleu_counts_each_of_a_meanings_references(data_file):
    references = list(references_in(data_file("e2e_test.csv")).values())
    assert (len(references), sum(map(len, references))) == (630, 4693)
    assert bleu([each[-1].upper() for each in references], references)[0] == pytest.approx(100)
