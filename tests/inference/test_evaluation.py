"""`score`, `logits` and `evaluate`, against a token at a time."""

import json
import math

import numpy as np
import pytest
from runs import metrics
from small_models import CONTEXT, LLAMA, next_log_probs, random_text, small_model, stored_model

import gptjax
from gptjax.data.tokenizers.kinds import ByteTokenizer
from gptjax.inference import LanguageModel, scoring
from gptjax.inference.scoring import sliding_windows


def log_probs(lm, text):
    tokens = lm.tokenizer.encode(text)
    return next_log_probs(lm, tokens[:-1])[np.arange(len(tokens) - 1), tokens[1:]]


def test_texts_packed_together_score_as_each_does_alone():
    lm, texts = small_model(), [random_text(length, seed=length) for length in (2, 81, 17, 40, 3, 77, 60)]
    for text, scores in zip(texts, lm.score(texts), strict=True):
        np.testing.assert_allclose(scores, log_probs(lm, text), atol=1e-4)
    assert [len(scores) for scores in lm.score(["", "a"])] == [0, 0]


def test_the_first_token_is_scored_after_the_opening_one():
    lm, text = small_model(), random_text(17)
    np.testing.assert_allclose(lm.score(text, first=True), log_probs(lm, "\n" + text), atol=1e-4)


def test_past_the_context_the_window_slides():
    lm, text = small_model(), random_text(141)
    expected = [*log_probs(lm, text[:81]), *log_probs(lm, text[40:121])[-40:], *log_probs(lm, text[60:])[-20:]]
    np.testing.assert_allclose(lm.score(text), expected, atol=1e-4)


def test_windows_too_wide_to_pack_go_through_the_cache(monkeypatch):
    texts = [random_text(300), random_text(290, seed=1), "short"]
    packed = LanguageModel(stored_model(LLAMA, context_length=512, num_layers=1)).score(texts)
    monkeypatch.setattr(scoring, "WIDEST_PACKED", 256)
    wide = LanguageModel(stored_model(LLAMA, context_length=513, num_layers=1)).score(texts)
    np.testing.assert_allclose(np.concatenate(wide), np.concatenate(packed), atol=1e-4)


def test_windows_score_each_token_once():
    for length, first, width, stride in np.random.default_rng(0).integers(1, 12, (500, 4)).tolist():
        windows = list(sliding_windows(range(length * 3), first, width, min(stride, width)))
        assert [token for w in windows for token in w.tokens[-w.scored :]] == list(range(first, length * 3))
        assert all(w.scored < len(w.tokens) == min(width, w.tokens[-1]) + 1 for w in windows)


@pytest.mark.parametrize("window, stride", [(None, None), (30, 30), (30, 7), (5, 1)])
def test_evaluate(tmp_path, window, stride):
    lm, texts = small_model(), ["a" + random_text(length, seed=length) for length in (170, 3, 45)]
    (tmp_path / "d.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    width, nats = window or CONTEXT, 0
    for text in texts:
        opened = "\n" + text
        for at in range(1, len(opened)):  # A token is scored in the first window that reaches it.
            end = min(len(text), next(end for end in range(width, 999, stride or width) if end >= at))
            nats -= log_probs(lm, opened[max(0, end - width) : at + 1])[-1]
    result = lm.evaluate(tmp_path / "d.jsonl", window=window, stride=stride)
    tokens, size = len("".join(texts)), len("".join(texts).encode())
    assert (result.tokens, result.bytes) == (tokens, size) and size > tokens
    assert result.loss == pytest.approx(nats / tokens, abs=1e-5)
    assert result.perplexity == pytest.approx(math.exp(nats / tokens), rel=1e-4)
    assert result.bits_per_byte == pytest.approx(nats / size / math.log(2), abs=1e-5)


def test_a_document_read_in_pieces_and_a_limit(tmp_path, monkeypatch):
    lm, text = small_model(), "a" + random_text(700)
    (tmp_path / "whole.txt").write_text(text)
    (tmp_path / "start.txt").write_text(text[:333])
    expected = lm.evaluate(tmp_path / "start.txt", stride=11)
    pieces = np.array_split(lm.tokenizer.encode(text), 19)
    monkeypatch.setattr(lm.tokenizer, "encode_pieces", lambda _: iter(pieces))
    assert lm.evaluate(tmp_path / "whole.txt", stride=11, limit=333) == expected


@pytest.mark.parametrize("limit", [None, 60])
def test_of_pairs_only_the_answers_are_scored(tmp_path, limit):
    lm = small_model()
    pairs = [
        ("a" + random_text(size, seed=size), "b" + random_text(more)) for size, more in [(9, 5), (20, 99), (99, 7)]
    ]
    (tmp_path / "d.jsonl").write_text("".join(json.dumps({"q": q, "a": {"text": a}}) + "\n" for q, a in pairs))
    scores = []
    for prompt, answer in pairs:
        opened = f"\n{prompt}\n{answer}"
        for at in range(len(opened) - len(answer), len(opened)):
            scores.append(log_probs(lm, opened[max(0, at - CONTEXT) : at + 1])[-1])
    result = lm.evaluate(tmp_path / "d.jsonl", prompt_template="{q}\\n", text_field="a.text", stride=1, limit=limit)
    assert result.tokens == len(scores[:limit])
    assert result.loss == pytest.approx(-np.mean(scores[:limit]), abs=1e-5)


def test_it_says_what_it_skipped_guessed_and_cut(tmp_path):
    records = [{"id": 1, "question": "a" * size, "answer": "b"} for size in (3, CONTEXT - 1, CONTEXT)]
    (tmp_path / "d.jsonl").write_text("\n".join([*map(json.dumps, records), "{", "{"]))
    notes = " ".join(small_model().evaluate(tmp_path / "d.jsonl", prompt_field="question", skip_broken=True).notes)
    assert "The field 'answer' is scored" in notes and "Skipped 2 as broken" in notes
    assert f"1 of 3 pairs are longer than the window of {CONTEXT} tokens" in notes


def test_any_source_scores_as_its_documents_do(tmp_path):
    lm, texts = small_model(), ["a cat", "a dog", "the hen"]
    (tmp_path / "plain.json").write_text(json.dumps(texts))
    (tmp_path / "lines.txt").write_text("\n".join(texts), encoding="utf-16-le")
    (tmp_path / "parted.txt").write_text("<|>".join(texts))
    (tmp_path / "bare.csv").write_text("".join(f"1,{text}\n" for text in texts))
    for folder, held in (("one", "valid"), ("other", "test")):
        (tmp_path / folder).mkdir()
        for split in ("train", "test", held):
            (tmp_path / folder / f"{split}.json").write_text(json.dumps(texts if split == held else ["more"]))
    sources = {"lines.txt": {"format": "lines", "encoding": "utf-16-le"}, "parted.txt": {"separator": "<|>"}}
    sources |= {"bare.csv": {"csv_header": False}, "one": {}, "other": {}}
    expected = lm.evaluate(tmp_path / "plain.json")
    for name, options in sources.items():
        result = lm.evaluate(tmp_path / name, **options)
        assert (result.loss, result.tokens) == (expected.loss, 17), name
    assert "only " + str(tmp_path / "other/test.json") in result.notes[0]


def test_a_token_file_scores_as_its_text_does(tmp_path):
    lm = LanguageModel(stored_model(LLAMA, ByteTokenizer()))
    (tmp_path / "a.json").write_text(json.dumps(["a cat", "the hen"]))
    np.array([256, *b"a cat", 256, *b"the hen", 256], "<u4").tofile(tmp_path / "a.bin")
    assert lm.evaluate(tmp_path / "a.bin", token_dtype="uint32") == lm.evaluate(tmp_path / "a.json")
    with pytest.raises(gptjax.Error, match="holds the id 256"):
        small_model().evaluate(tmp_path / "a.bin", token_dtype="uint32")


def test_prepared_data_gives_the_loss_that_training_logged(unbroken, run_file):
    corpus = gptjax.prepare(gptjax.load_config(run_file))
    result = gptjax.load(unbroken).evaluate(corpus.path)
    assert result.tokens == corpus.val_tokens - 1
    assert result.loss == pytest.approx(metrics(unbroken)[-1]["val_loss"], abs=1e-5)
    with pytest.raises(gptjax.Error, match="another tokenizer"):
        small_model().evaluate(corpus.path)


def test_prompts_in_prepared_data_are_not_scored(tmp_path):
    lm = small_model()
    lm.export(tmp_path / "model")
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).write_text('{"question": "what is it ", "text": "a cat"}\n')
    data = {"source": tmp_path / "a.jsonl", "val_source": tmp_path / "b.jsonl", "tokenizer": tmp_path / "model"}
    config = gptjax.default_config()
    config.data.update({key: str(path) for key, path in data.items()}, prompt_field="question", text_field="text")
    result = lm.evaluate(gptjax.prepare(config).path)
    assert (result.tokens, result.loss) == (5, pytest.approx(-log_probs(lm, "what is it a cat")[-5:].mean(), abs=1e-5))


@pytest.mark.parametrize(
    "text, options, message",
    [
        ("", {}, "no text"),
        ("ab", {"window": 81}, "80 or less"),
        ("ab", {"window": 8, "stride": 9}, "skip tokens"),
        ("ab", {"limit": 0}, "limit=0"),
        ("ab", {"limit": 10**400}, "limit must be at most"),
        ("ab", {"window": 0}, "window=0"),
        ("ab", {"document_masks": False}, "prepare the text"),
        ("ab", {"packing": "whole"}, "prepare the text"),
        ("ab", {"prompt_field": "a"}, "has no effect"),
        ("ab", {"seperator": "a"}, "Did you mean separator"),
        ("aB", {}, "'B'"),
    ],
)
def test_what_cannot_be_evaluated(tmp_path, text, options, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(gptjax.Error, match=message):
        small_model().evaluate(tmp_path / "a.txt", **options)


@pytest.mark.parametrize("tokens", [[1, 2], [[1], [1, 2]], [[0.5]], [[]], [[29]], [[-1]], [[0] * 81]])
def test_logits_refuses_what_is_no_batch_of_tokens(tokens):
    with pytest.raises(gptjax.Error):
        small_model().logits(tokens)
