"""`--minutes`. How well it keeps time is for experiments/benchmarks/dial.py; here most steps take a stated time."""

import json
import random
import re
from types import SimpleNamespace

import pytest
from runs import finish, metrics, spawn_hosts, write_corpus
from small_models import LLAMA, stored_model

import gptjax
from gptjax.config import flatten
from gptjax.data.tokenizers.kinds import ByteTokenizer
from gptjax.main import main
from gptjax.run import dial, machine
from gptjax.storage.models import export_model

pytestmark = pytest.mark.one_version


@pytest.fixture
def steady(monkeypatch):
    """A machine of 100 GFLOP/s on which a step takes 0.1 s, compiling it 2 s, and all else no time."""
    monkeypatch.setattr(machine, "matmul_rate", lambda *_: 1e11)
    monkeypatch.setattr(machine, "_steady", lambda rate, _: rate)
    monkeypatch.setattr(dial, "_time_steps", lambda *_: dial._Timing(0.1, 2))
    monkeypatch.setattr(dial, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(dial.clock, "began", lambda: 0)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("words") / "words.txt")


def plan(minutes, hardware=None, name="modern", **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return gptjax.plan(gptjax.load_config(name, {"train.minutes": minutes} | overrides), hardware)


@pytest.mark.slow
def test_a_run_is_stored_as_plain_numbers_and_resumes_and_repeats(words, tmp_path, capsys):
    flags = ["--minutes=30", f"--config.data.source={words}", "--config.model.d_model=32", "--json"]
    run = f"--workdir={tmp_path / 'run'}"
    assert main(["plan", *flags]) == 0
    planned = json.loads(capsys.readouterr().out)["chosen"]
    assert main([*flags, run, "--config.train.stop_after=7"]) == 0
    assert "More text would help more than more time." in capsys.readouterr().err
    stored = flatten(gptjax.stored_config(tmp_path / "run").to_dict())
    assert planned.items() <= stored.items() and stored["model.d_model"] == 32 and stored["train.minutes"] is None

    assert main([*flags, run]) == 0
    assert "Resuming from step 7" in (said := capsys.readouterr().err) and "Chosen" not in said
    gptjax.train(gptjax.stored_config(tmp_path / "run"), tmp_path / "again")
    assert metrics(tmp_path / "run") == metrics(tmp_path / "again")
    assert main([*flags[1:], run, "--minutes=40"]) == 2
    assert "train.minutes is 30.0 there, 40.0 here" in capsys.readouterr().err


@pytest.mark.slow
def test_two_hosts_make_one_choice(words, tmp_path):
    flags = "--minutes=30", f"--config.data.source={words}", "--config.model.d_model=32", f"--workdir={tmp_path}"
    finish(*spawn_hosts(*flags, "--config.train.stop_after=2", "--config.train.log_every=1"))
    assert metrics(tmp_path)[-1]["step"] == 2 and gptjax.stored_config(tmp_path).train.batch_size % 4 == 0


def test_the_steps_fill_the_time_and_a_config_keeps_its_size(steady, run_file):
    found = plan(2, name=run_file, train__eval_every=0, train__final_eval_tokens=128)
    assert found.chosen == {"train.steps": int((120 - 2.3 * 2 - 0.045) / 0.1)}
    assert found.seconds == pytest.approx(0.1 * found.chosen["train.steps"])


def test_a_time_too_short_is_refused_with_one_that_works(steady, words):
    with pytest.raises(gptjax.Error, match=r"0.05 minutes are too few") as refusal:
        plan(0.05, data__source=words)
    least = float(re.search(r"--minutes=([\d.]+) or more", str(refusal.value))[1])
    assert least <= 0.2 and plan(least, data__source=words).chosen["train.steps"] >= dial.FEWEST_STEPS


def test_a_model_far_too_large_for_the_time_is_refused_without_a_step(steady, words, monkeypatch):
    monkeypatch.setattr(dial, "_time_steps", None)
    with pytest.raises(gptjax.Error, match="or a smaller model or batch"):
        plan(2, name="125m:trial", data__source=words, data__tokenizer="byte", train__batch_size=512)


def test_more_time_or_hardware_buys_a_larger_model_and_downloads_nothing():
    found = [plan(minutes, chips, data__source="fineweb") for minutes, chips in ((5, "h100"), (99, "h100-8"))]
    assert found[0].parameters < found[1].parameters / 4
    for each, minutes in zip(found, (5, 99), strict=True):
        assert 0.6 * 60 * minutes < each.seconds < 60 * minutes and each.fits and each.dtype == "bfloat16"
        assert each.chosen["data.max_tokens"] is None or each.chosen["data.max_tokens"] > each.tokens
    assert 20 <= found[1].chosen["model.num_layers"] <= 26  # nanochat's depth for this time is 24.


def test_a_small_corpus_gets_a_smaller_model_and_stronger_decay(words):
    small, large = (plan(10, "h100", data__source=source) for source in (words, "fineweb"))
    assert small.parameters < large.parameters / 50 and small.epochs < 2 * dial.MOST_EPOCHS
    assert small.chosen["optimizer.ngram_decay"] > 5 * large.chosen["optimizer.ngram_decay"]


@pytest.mark.parametrize(
    "given",
    [
        {"model.d_model": 100, "train.batch_size": 3, "optimizer.learning_rate": 0.002},
        {"model.num_heads": 3, "model.num_layers": 5, "data.vocab_size": 999, "train.dtype": "float32"},
        {"model.num_kv_heads": 2, "train.sequence_length": 4096, "model.ngram_length": 1},
    ],
)
def test_what_the_user_gives_is_kept(given, capsys):
    config = gptjax.load_config("modern", {"train.minutes": 10, "data.source": "fineweb"} | given)
    choice = dial.dialled(gptjax.config.build(gptjax.config.Config, config), None, machine.Machine("h100"))
    assert given.items() <= flatten(choice.config).items() and not given.keys() & choice.values.keys()
    assert gptjax.plan(config, "h100").chosen == choice.values and "no effect" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "letters", ["ACGT", "0123456789 ", "".join(map(chr, range(0x4E00, 0x5600)))], ids=["genes", "digits", "Chinese"]
)
def test_the_vocabulary_suits_any_script(steady, tmp_path, letters):
    (tmp_path / "text.txt").write_text("".join(random.Random(0).choices(letters, k=30_000)), "utf-8")
    assert plan(2, data__source=tmp_path / "text.txt").vocab_size > 256 + len(letters)


def test_prepared_data_keeps_its_tokenizer(steady, run_file, tmp_path, capsys):
    gptjax.prepare(gptjax.load_config(run_file), tmp_path / "data")
    assert plan(2, data__source=tmp_path / "data").vocab_size == 15
    assert plan(2, data__mixture=[tmp_path / "data", write_corpus(tmp_path / "more.txt", seed=1)]).vocab_size == 15
    assert "no effect" not in capsys.readouterr().err


def test_tuning_takes_no_longer_than_the_time_or_than_the_data_bears(steady, words, tmp_path, capsys):
    base = export_model(stored_model(LLAMA, ByteTokenizer(), d_model=32), tmp_path).path
    flags = ["plan", f"--config.train.init_from={base}", f"--config.data.source={words}", "--json"]
    tokens = []
    for more in (["--minutes=0.2"], ["--minutes=60"], ["--config=finetune"]):
        assert main([*flags, *more]) == 0
        tokens.append(json.loads(capsys.readouterr().out)["tokens"])
    assert tokens[0] < tokens[1] == tokens[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--minutes=soon"], "should be a finite number"),
        (["--minutes=0"], "train.minutes"),
        (["--minutes=2", "--config.train.steps=9"], "train.minutes takes the place of train.steps"),
        (["--minutes=2", "--config.train.epochs=9"], "train.minutes takes the place of train.epochs"),
        (["plan", "--minutes=2", "--parameters=1B"], "Leave one out"),
        (["sweep", "--config=toy", "--config.train.minutes=2", "--grid=seed=0,1", "--workdir=s"], "plan --minutes"),
    ],
)
def test_what_is_refused(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_noise_in_the_machines_rate_changes_no_choice(monkeypatch, tmp_path):
    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path))
    rates = iter([100.0, 90.0, 115.0, 200.0, 190.0])
    monkeypatch.setattr(machine, "matmul_rate", lambda *_: next(rates))
    assert [machine.Machine().peak("float32", "full") for _ in range(5)] == [100, 100, 100, 200, 200]
