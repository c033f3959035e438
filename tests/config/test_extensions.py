"""The manual's extension file, used as a user would use it."""

import hashlib
import json

import numpy as np
import pytest
from extended import built_in_entries, manual_code
from runs import metrics

import gptjax
from gptjax.config import extensions

CHOSEN = {"model.block": "parallel", "model.attention": "gated", "model.mlp": "leaky"}
CHOSEN |= {"optimizer.name": "lion", "train.objective": "late", "model.sliding_window": 3, "model.taps": 2}


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    path = tmp_path_factory.mktemp("extension") / "mine.py"
    path.write_text(manual_code()[0])
    extensions.import_file(path)
    return path


@pytest.fixture(scope="module")
def extended(mine, train):
    train(mine.parent / "run", **CHOSEN)
    return mine.parent / "run"


@pytest.mark.one_version
def test_a_run_learns_resumes_and_records_the_file(mine, extended, train, tmp_path):
    train(tmp_path, train__stop_after=7, **CHOSEN)
    train(tmp_path, **CHOSEN)
    assert metrics(tmp_path) == metrics(extended)
    assert metrics(extended)[-1]["loss"] < metrics(extended)[0]["loss"] - 0.2
    recorded = json.loads((extended / "run.json").read_text())["starts"][0]["code"]["extensions"]
    assert recorded == {str(mine): hashlib.sha256(mine.read_bytes()).hexdigest()}
    with pytest.raises(gptjax.Error, match=r"lion_beta is 0\.99 there, 0\.5 here"):
        train(tmp_path, optimizer__lion_beta=0.5, **CHOSEN)


def test_two_layers_with_two_taps_and_a_window_of_three_see_seven_tokens(extended):
    tokens = np.tile(np.arange(1, 13), (2, 1))
    tokens[1, 2] = 0
    before, after = np.asarray(gptjax.load(extended).logits(tokens))
    assert np.flatnonzero(np.abs(before - after).max(axis=-1)).tolist() == [2, 3, 4, 5, 6, 7, 8]


@pytest.mark.one_version
def test_cached_decoding_follows_the_extensions(extended):
    model = gptjax.load(extended)
    tokens = np.array([model.tokenizer.encode("the c" + model.generate("the c", max_new_tokens=9, temperature=0.0))])
    assert np.asarray(model.logits(tokens))[0, 4:-1].argmax(axis=-1).tolist() == tokens[0, 5:].tolist()


@pytest.mark.one_version
def test_an_extensions_key_can_be_swept(extended, run_file, tmp_path):
    same, other = gptjax.sweep(gptjax.load_config(run_file, CHOSEN), tmp_path, {"model.slope": [0.1, 0.9]})
    assert same.val_loss == metrics(extended)[-1]["val_loss"] != other.val_loss


def test_loading_without_the_import_is_refused_by_name(extended, monkeypatch):
    monkeypatch.setattr(extensions, "_ENTRIES", built_in_entries())
    with pytest.raises(gptjax.Error, match=r"'(parallel|gated|leaky)'.*--import=FILE"):
        gptjax.load(extended)


def test_transformers_gets_no_model_that_it_would_run_wrongly(extended, tmp_path):
    with pytest.raises(gptjax.Error, match=r"block=parallel"):
        gptjax.load(extended).export(tmp_path / "out", format="hf")
    assert not (tmp_path / "out").exists()
