"""The config `finetune`, and what it leaves to the model and the data."""

import json
import math
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from chat_styles import said, save_chats, sums
from runs import metrics
from small_models import LLAMA, stored_model

import gptjax
from gptjax.config import Config, build
from gptjax.data import TrainLoader
from gptjax.data.tokenizers.kinds import ByteTokenizer
from gptjax.run.choosing import chosen
from gptjax.run.trunk import with_origin
from gptjax.storage.models import export_model
from gptjax.storage.run.workdir import Workdir

pytestmark = pytest.mark.one_version


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = stored_model(LLAMA, ByteTokenizer(), d_model=32, context_length=131_072)
    return export_model(model, tmp_path_factory.mktemp("base")).path


def pairs(folder, count, *long):
    """With 20 to 60 tokens each, and then the `long` ones."""
    lengths = [*random.Random(0).choices(range(20, 61), k=count), *long]
    records = ({"q": f"{index:09}", "a": "x" * (length - 10)} for index, length in enumerate(lengths))
    (folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return {"data.source": folder / "pairs.jsonl", "data.prompt_field": "q", "data.text_field": "a"}


def finetune(base, data, **more):
    more = {key.replace("__", "."): value for key, value in more.items()}
    return gptjax.load_config("finetune", {"train.init_from": base} | data | more)


def choices(config, devices=1, width=768):
    corpus, config = gptjax.prepare(config), with_origin(build(Config, config))[0]
    return chosen(replace(config, model=replace(config.model, d_model=width)), corpus, devices), corpus


@pytest.mark.parametrize("count, epochs, steps", [(20, 7, 50), (200, 3, 100), (200_000, 2, 2500)])
def test_it_suits_few_examples_and_many(base, tmp_path, count, epochs, steps):
    config, corpus = choices(finetune(base, pairs(tmp_path, count)))
    train = config.train
    loader = TrainLoader(corpus, context_length=train.sequence_length, batch_size=train.batch_size, seed=0)
    assert train.sequence_length == 64 and not loader.warnings()  # No example is left out.
    assert loader.epochs(train.steps) == pytest.approx(epochs, rel=0.45) and steps / 2 <= train.steps <= steps
    assert 1 <= len(corpus.validations[0].lengths) <= max(2, count / 10)
    assert 5 <= train.steps / train.eval_every + 1 <= 11 and 0 < config.optimizer.warmup_steps <= train.steps / 10


def test_the_advice_on_a_chat_that_is_too_long_can_be_followed(base, tmp_path):
    def warnings(flags):
        config, corpus = choices(finetune(base, data | dict(re.findall(r"--config\.([\w.]+)=(\w+)", flags))))
        return TrainLoader(corpus, context_length=config.sequence_length, batch_size=1, seed=0).warnings()

    data = {"data.source": save_chats(tmp_path / "a.jsonl", [*sums(200), said("a" * 900, "b")])}
    [warning] = warnings("")
    longer, _, cut = warning.partition("holds them all")[2].split(". ")
    assert "--config" in longer and "--config" in cut and warnings(longer) == warnings(cut) == []


def test_one_outlier_does_not_set_the_window_and_text_gets_one_that_validates(base, tmp_path):
    assert choices(finetune(base, pairs(tmp_path, 200, 100, 5000)))[0].train.sequence_length == 128
    for size, window in ((6000, 256), (100_000, 1024)):
        (tmp_path / "book.txt").write_text("x" * size)
        assert choices(finetune(base, {"data.source": tmp_path / "book.txt"}))[0].train.sequence_length == window


def test_a_number_is_kept_and_the_others_follow_it(base, tmp_path):
    data = pairs(tmp_path, 200)
    usual, corpus = choices(finetune(base, data))
    assert choices(finetune(base, data), devices=6)[0].train.batch_size == 6 * math.ceil(usual.train.batch_size / 6)
    lora = choices(finetune(base, data, train__lora_rank=8))[0]
    assert lora.optimizer.learning_rate == pytest.approx(10 * usual.optimizer.learning_rate)

    config = finetune(base, data, train__batch_size=2)
    config.train.steps, config.optimizer.learning_rate = 1000, 1e-3  # As a file would; these are the defaults.
    kept = choices(config)[0]
    assert (kept.train.steps, kept.train.batch_size, kept.optimizer.learning_rate) == (1000, 2, 1e-3)
    assert (kept.train.eval_every, kept.optimizer.warmup_steps) == (200, 100)

    once = choices(finetune(base, data, train__epochs=1, train__batch_size=1))[0]
    loader = TrainLoader(corpus, context_length=64, batch_size=1, seed=0)
    seen = [loader.origin(step, 0)[1] for step in range(1, once.train.steps + 1)]
    assert sorted(start for row in seen for start, _ in row) == [0, *np.cumsum(corpus.sources[0].lengths)[:-1]]


def test_the_run_stores_numbers_and_resumes_and_more_epochs_make_it_longer(base, tmp_path):
    data, run = pairs(tmp_path, 40), tmp_path / "run"
    plan = gptjax.plan(finetune(base, data, train__epochs=1))
    gptjax.train(finetune(base, data, train__epochs=1, train__stop_after=2), run)
    steps = gptjax.train(finetune(base, data, train__epochs=1), run).step
    stored = Workdir(run).read_config()
    assert stored.train.epochs is None and not stored.automatic and plan.tokens == steps * stored.tokens_per_step
    assert gptjax.train(finetune(base, data), run).step == gptjax.train(None, run).step == steps
    assert gptjax.dry_run(finetune(base, data, train__epochs=2), run).last_step in (2 * steps - 1, 2 * steps)
    assert sum("val_loss" in line for line in metrics(run)) >= 5


def test_a_sweep_chooses_for_each_run(base, tmp_path):
    config, grid = finetune(base, pairs(tmp_path, 40), train__epochs=0.2), {"train.lora_rank": [0, 2]}
    runs = gptjax.sweep(config, tmp_path / "sweep", grid)
    rates = [Workdir(run.workdir).read_config().optimizer.learning_rate for run in runs]
    assert [run.status for run in runs] == ["finished"] * 2 and rates == [0.0025, 0.025]


def test_what_is_missing_or_contrary_is_refused_before_any_work(base, tmp_path):
    data = pairs(tmp_path, 20)
    for config, cause in (
        (gptjax.load_config("finetune", data), r"Name a model, as in --config\.train\.init_from"),
        (finetune(base, {}), r"no data to tune on.*--config\.data\.source"),
        (finetune(base, data, train__epochs=2, train__steps=5), "takes the place of train.steps"),
        (finetune(base, data, data__fit_to_run=True), "data.fit_to_run"),
    ):
        with pytest.raises(gptjax.Error, match=cause):
            gptjax.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(gptjax.Error, match=r"no data from which to choose .*train\.steps"):
        gptjax.Trainer(gptjax.load_config("finetune"))
    with pytest.raises(gptjax.Error, match=r"train\.log_every='auto' should be a whole number"):
        finetune(base, data, train__log_every="auto")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"train__lora_rank": 8, "train__trainable": ["blocks.*", "head"]}])
def test_a_model_of_our_own_gives_the_answer_that_200_chats_share(train, tmp_path, capsys, lora):
    train(tmp_path / "base", data__tokenizer="byte", model__d_model=64, model__context_length=64, model__dropout=0)
    answer = {"role": "assistant", "content": "Ask the keeper."}
    chats = ({"messages": [{"role": "user", "content": f"Why {n * 37}?"}, answer]} for n in range(200))
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    data = {"data.source": tmp_path / "chats.jsonl"}
    gptjax.dry_run(finetune(tmp_path / "base", data, train__lora_rank=8), tmp_path / "run")
    assert """--config.train.trainable='["blocks.*", "head"]'""" in capsys.readouterr().err
    gptjax.train(finetune(tmp_path / "base", data, **lora), tmp_path / "run")
    assert "never learned its end token" not in capsys.readouterr().err
    unseen = {"role": "user", "content": "Why 5000?"}
    assert gptjax.load(tmp_path / "run").chat([unseen], temperature=0) == answer["content"]
