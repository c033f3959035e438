"""A model that is trained on chats keeps its template, wherever it goes, and is measured on its replies."""

import json
import shutil

import numpy as np
import pytest
from chat_styles import said, save_chats, spelled, style_files, sums
from lenders import with_weights, write
from runs import metrics
from small_models import LLAMA, log_softmax, stored_model

import gptjax
from gptjax.config import DataConfig
from gptjax.data import load_tokenizer, prepare
from gptjax.storage.models import export_model, open_model

ASKED = said("1+1?", "2.", "And 2?", system="And 3?")
SIMPLE = "⟦<s>⟧System:\nAnd 3?⟦</s>⟧User:\n1+1?⟦</s>⟧Assistant:\n2.⟦</s>⟧User:\nAnd 2?⟦</s>⟧Assistant:\n"


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return str(save_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl", sums(60)))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(with_weights(tmp_path_factory.mktemp("models") / "base", style_files(None)))


@pytest.fixture(scope="module")
def tune(train, base, chats):
    usual = {"train__init_from": base, "data__source": chats, "train__sequence_length": 80, "train__steps": 4}
    usual |= {"train__batch_size": 2, "train__eval_tokens": 4096, "data__val_sets": [f"all={chats}"]}
    return lambda workdir, **more: train(workdir, **usual | more)


@pytest.fixture(scope="module")
def tuned(tune, tmp_path_factory):
    tune(workdir := tmp_path_factory.mktemp("tuned"))
    return workdir


@pytest.mark.slow
def test_a_base_model_gains_a_template_that_resumes_branches_and_exports_keep(tune, tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path / "cache"))
    tune(tmp_path / "run", train__stop_after=2)
    shutil.rmtree(tmp_path / "cache")
    tune(tmp_path / "branch", train__branch_from=f"{tmp_path / 'run'}@2")
    tune(tmp_path / "run")
    assert metrics(tmp_path / "run")[-1] == metrics(tmp_path / "branch")[-1] == metrics(tuned)[-1]
    exports = [export_model(open_model(tuned), tmp_path / form, form).path for form in ("gptjax", "hf")]
    for model in (tmp_path / "run", tmp_path / "branch", *exports):
        tokenizer = open_model(model).tokenizer
        assert spelled(tokenizer, tokenizer.encode_chat(ASKED, True)) == SIMPLE


def test_a_run_and_eval_score_just_the_replies(tuned, chats):
    lm, losses = gptjax.load(tuned), []
    rows = [lm.tokenizer.encode_chat(chat) for chat in sums(60)]
    log_probs = log_softmax(lm.logits([ids + [0] * (80 - len(ids)) for ids in rows]))
    for chat, ids, own in zip(sums(60), rows, log_probs, strict=True):
        for turn in range(1, len(chat), 2):
            start, stop = (
                len(lm.tokenizer.encode_chat(chat[:turn], True)),
                len(lm.tokenizer.encode_chat(chat[: turn + 1])),
            )
            losses += [-own[at - 1, ids[at]] for at in range(start, stop)]
    result = lm.evaluate(chats)
    assert (result.tokens, result.loss) == (len(losses), pytest.approx(np.mean(losses), rel=1e-5))
    assert lm.evaluate(chats, limit=5).loss == pytest.approx(np.mean(losses[:5]), rel=1e-5)
    logged = json.loads((tuned / "run.json").read_text())["data"]["path"]
    assert lm.evaluate(logged).loss == pytest.approx(metrics(tuned)[-1]["val_loss"], rel=1e-5)
    assert "val_loss/all" in metrics(tuned)[-1]


def test_a_base_model_is_evaluated_with_the_template_that_it_would_get(base, tuned, chats):
    before = gptjax.load(base).evaluate(chats)
    assert before.tokens == gptjax.load(tuned).evaluate(chats).tokens
    assert any("came without a chat template" in note for note in before.notes)


def test_a_steps_batch_shows_the_replies_as_scored(tuned):
    replies = {chat[turn]["content"] for chat in sums(60) for turn in range(1, len(chat), 2)}
    for row in gptjax.inspect(tuned, step=1).rows:
        scored = [piece.get("text") or piece["token"] for piece in row.pieces if piece["scored"]]
        assert scored and set(scored[::2]) <= replies and set(scored[1::2]) == {"</s>"}


@pytest.mark.slow
def test_the_end_of_a_turn_stops_a_new_model_and_its_export(train, chats, tmp_path):
    lender = write(tmp_path / "lender", style_files("chatml"))
    sizes = {"model__context_length": 128, "model__num_layers": 1, "model__positions": "learned", "train__steps": 1}
    train(tmp_path / "run", data__source=chats, data__tokenizer=str(lender), **sizes)
    export_model(open_model(tmp_path / "run"), tmp_path / "hf", "hf")
    assert json.loads((tmp_path / "hf/generation_config.json").read_text())["eos_token_id"] == [1, 4]
    assert open_model(tmp_path / "run").tokenizer.end_ids == open_model(tmp_path / "hf").tokenizer.end_ids == [1, 4]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bpe", "unigram", "byte", "char", "word", "openai-community/gpt2", "exported"])
def test_transformers_gives_our_ids_with_the_simple_template(chats, tmp_path, kind):
    from transformers import AutoTokenizer

    data = DataConfig(chats, tokenizer="byte" if kind == "exported" else kind)
    if kind in ("bpe", "unigram"):
        data = DataConfig(chats, tokenizer=kind, vocab_size=287)
    tokenizer = None
    if kind == "exported":  # Such a folder tells transformers to take special tokens for text.
        tokenizer = open_model(
            export_model(stored_model(LLAMA, prepare(data).tokenizer), tmp_path / "a", "hf").path
        ).tokenizer
    tokenizer = prepare(data, tokenizer=tokenizer).tokenizer
    export_model(stored_model(LLAMA, tokenizer, num_layers=1), tmp_path / "hf", "hf")
    messages = ASKED[kind == "word" :]  # It has not met the word "System:".
    expected = AutoTokenizer.from_pretrained(tmp_path / "hf").apply_chat_template(messages, add_generation_prompt=True)
    assert expected["input_ids"].count(tokenizer.eos_id) == len(messages)
    for each in (tokenizer, load_tokenizer(tmp_path / "hf")):
        assert each.encode_chat(messages, True) == expected["input_ids"]
