"""Tokenizers that we train are lossless and repeatable; others' give their own libraries' ids."""

import io
import json

import numpy as np
import pytest
import sentencepiece
from corpora import AWKWARD, as_jsonl, prepared, prose, save, stored, texts
from hypothesis import example, given, strategies

from gptjax import Error
from gptjax.data import load_tokenizer
from gptjax.data.tokenizers.cutting import cut
from gptjax.data.tokenizers.kinds import CharTokenizer, WordTokenizer

DOCUMENTS = prose(60) + AWKWARD
LOSSLESS = ("byte", "bpe", "unigram")


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    source = save(folder / "a.jsonl", as_jsonl(DOCUMENTS))
    options = {"vocab_size": 500, "val_fraction": 0.2}
    return {kind: prepared(source, folder / kind, tokenizer=kind, **options) for kind in (*LOSSLESS, "char", "word")}


@pytest.mark.parametrize("kind", LOSSLESS)
@given(strategies.lists(strategies.text() | strategies.sampled_from([*" ▁\t\n\r\0\ufeff\ufffd⁇▅", *AWKWARD])))
@example([" " * 9000, "▁" * 9000, "é" * 9000, " a"])
def test_any_unicode_makes_the_round_trip(corpora, kind, pieces):
    tokenizer, text = corpora[kind].tokenizer, "".join(pieces)
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.token_bytes[ids].sum() == len(text.encode())
    assert tokenizer.eos_id not in ids
    assert tokenizer.decode(tokenizer.encode_batch([text])[0]) == text


@given(strategies.text(min_size=1))
def test_any_unicode_makes_the_round_trip_as_characters(text):
    tokenizer = CharTokenizer("".join(sorted(set(text))), eos=True)
    assert tokenizer.decode(tokenizer.encode(text)) == text


@given(strategies.lists(strategies.text(" \n,ab")), strategies.integers(2, 9))
def test_cutting_keeps_the_text_and_ignores_how_it_arrived(pieces, size):
    chunks = list(cut(pieces, size))
    assert "".join(chunks) == "".join(pieces)
    assert chunks == list(cut(["".join(pieces)], size))
    assert all(0 < len(chunk) <= size for chunk in chunks)


@pytest.mark.parametrize("kind", [*LOSSLESS, "char"])
def test_shards_hold_every_document_unchanged(corpora, kind):
    corpus = corpora[kind]
    assert sorted(texts(corpus, "train") + texts(corpus, "val")) == sorted(DOCUMENTS)
    assert (corpus.documents, corpus.bytes) == (len(DOCUMENTS), len("".join(DOCUMENTS).encode()))


@pytest.mark.parametrize("kind", [*LOSSLESS, "char", "word"])
def test_a_saved_tokenizer_loads_the_same(corpora, kind, tmp_path):
    tokenizer = corpora[kind].tokenizer
    tokenizer.save(tmp_path)
    loaded = load_tokenizer(tmp_path)
    assert (loaded.fingerprint, loaded.eos_id) == (tokenizer.fingerprint, tokenizer.eos_id)
    assert loaded.encode(AWKWARD[2]) == tokenizer.encode(AWKWARD[2])
    description = json.loads((tmp_path / "gptjax_tokenizer.json").read_text())
    save(tmp_path / "gptjax_tokenizer.json", json.dumps(description | {"format_version": 2}))
    with pytest.raises(Error, match="Upgrade gptjax"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_training_on_a_sample_is_repeatable_and_reaches_the_end_of_the_corpus(tmp_path, kind):
    source = save(
        tmp_path / "a.jsonl", as_jsonl(prose(200) + [f"zyzzyva, zyzzyva. zyzzyva {n} " * 10 for n in range(100)])
    )
    options = {"tokenizer": kind, "vocab_size": 400, "sample_chars": 15_000}
    first, second = (prepared(source, tmp_path / f"{n}", workers=n, **options) for n in (1, 3))
    assert first.fingerprint == second.fingerprint
    assert first.vocab_size == 400
    assert len(first.tokenizer.encode(" zyzzyva")) == 1


def test_a_corpus_on_one_line_trains_the_tokenizer_and_is_kept_whole(tmp_path, small_parts):
    line = " ".join(prose(100)) + " quixotic" * 200
    corpus = prepared(save(tmp_path / "a.txt", line), tokenizer="bpe", vocab_size=400)
    assert len(corpus.tokenizer.encode(" quixotic")) == 1
    ids = np.concatenate([stored(corpus, "train"), stored(corpus, "val")])
    assert ids.tolist() == [*corpus.tokenizer.processor.encode(line), corpus.tokenizer.eos_id]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize(("size", "bound"), [(50_000, "at most"), (100, "at least")])
def test_a_vocabulary_that_cannot_be_trained_names_a_size_that_can(tmp_path, kind, size, bound):
    source = save(tmp_path / "a.txt", " ".join(prose(5)))
    with pytest.raises(Error, match=rf"data.vocab_size to {bound} \d+") as refusal:
        prepared(source, tokenizer=kind, vocab_size=size)
    named = int(str(refusal.value).split()[-1].rstrip("."))
    assert prepared(source, tokenizer=kind, vocab_size=named).vocab_size == named


def test_char_on_one_text_has_just_its_characters(tmp_path):
    tokenizer = prepared(save(tmp_path / "a.txt", "abracadabra\n" * 20), tokenizer="char").tokenizer
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.encode("\nabcdr")) == (6, None, [0, 1, 2, 3, 4, 5])
    with pytest.raises(Error, match=r"'é' \(U\+00E9\)"):
        tokenizer.encode("cabé")


def test_word_keeps_the_commonest_words(tmp_path):
    source = save(tmp_path / "a.txt", "the,  cat,  the,  dog\nthe,  cat,  " * 400)
    whole = prepared(source, tokenizer="word").tokenizer
    assert (whole.words, whole.vocab_size) == (["the,", "cat,", "dog"], 3)
    with pytest.raises(Error, match="'bird'"):
        whole.encode("dog bird")
    cut_down = prepared(source, tokenizer="word", vocab_size=2).tokenizer
    assert cut_down.decode(cut_down.encode("the,\n dog")) == "the, <unk>"


def test_ids_above_65535_are_stored_without_wrapping(tmp_path):
    WordTokenizer([f"w{n}" for n in range(70_000)], unk=False, eos=False).save(tmp_path / "words")
    corpus = prepared(save(tmp_path / "a.txt", "w69999 w65536 w1 " * 50), tokenizer=str(tmp_path / "words"))
    assert stored(corpus, "train")[:3].tolist() == [69_999, 65_536, 1]
    assert corpus.sources[0].read(np.array([0]), 3).tolist() == [[69_999, 65_536, 1]]


@pytest.fixture(scope="module")
def llama_like(tmp_path_factory):
    """A SentencePiece file that puts a space before every text."""
    model = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(50)), model_writer=model, vocab_size=400, **options
    )
    return save(tmp_path_factory.mktemp("model") / "my.model", model.getvalue())


def test_a_sentencepiece_file_marks_only_the_true_start_of_a_long_text(tmp_path, llama_like, small_parts):
    text = " ".join(prose(100, seed=1))
    corpus = prepared(save(tmp_path / "a.txt", text), tokenizer=str(llama_like))
    library = sentencepiece.SentencePieceProcessor(str(llama_like))
    assert [*stored(corpus, "train"), *stored(corpus, "val")] == library.encode(text, add_eos=True)
    assert np.concatenate(list(corpus.tokenizer.encode_pieces([text]))).tolist() == library.encode(text)


def test_no_space_comes_between_a_prompt_and_its_answer(tmp_path, llama_like):
    pairs = [(text[:cut_at], text[cut_at:]) for text in prose(3) for cut_at in range(10, 30)]
    source = save(tmp_path / "a.jsonl", "\n".join(json.dumps({"q": q, "answer": a}) for q, a in pairs))
    corpus = prepared(
        source,
        tokenizer=str(llama_like),
        prompt_field="q",
        val_source=str(save(tmp_path / "v.jsonl", source.read_text())),
    )
    ids = stored(corpus, "train") & 0x7FFFFFFF
    runs = np.split(ids, np.flatnonzero(ids == corpus.tokenizer.eos_id) + 1)[:-1]
    assert [corpus.tokenizer.decode(run) for run in runs] == [q + a for q, a in pairs]


def test_a_hugging_face_folder_takes_special_tokens_as_text(tmp_path):
    import tokenizers

    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator(DOCUMENTS, 400, special_tokens=["<|endoftext|>"], show_progress=False)
    library.enable_truncation(5)
    library.save(str(tmp_path / "tokenizer.json"))
    corpus = prepared(save(tmp_path / "a.jsonl", as_jsonl(DOCUMENTS)), tokenizer=str(tmp_path), val_fraction=0.2)
    assert corpus.tokenizer.eos_id == 0
    assert sorted(texts(corpus, "train") + texts(corpus, "val")) == sorted(DOCUMENTS)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("BPE", "Did you mean bpe"),
        ("none.model", "no tokenizer at"),
        ("a.txt", "Cannot read a tokenizer"),
        (".", "no tok"),
    ],
)
def test_a_wrong_tokenizer_is_refused(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Error, match=message):
        prepared(save(tmp_path / "a.txt", "some text"), tokenizer=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small", "spiece.model"])
def test_real_tokenizers_give_their_libraries_ids_on_wikitext(data_file, tmp_path, name):
    import tokenizers
    from huggingface_hub import hf_hub_download

    if name == "spiece.model":
        name = hf_hub_download("google-t5/t5-small", name)
        encode, eos = sentencepiece.SentencePieceProcessor(name).encode, 1
    else:
        library = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        library.encode_special_tokens = True  # WikiText spells <unk>, which is text to us.
        encode, eos = lambda text: library.encode(text, add_special_tokens=False).ids, 50256 if "gpt2" in name else 1
    paragraphs = [line for line in data_file("wikitext2_test.txt").read_text().split("\n") if line.strip()]
    long_text = data_file("wikitext2_valid.txt")
    corpus = prepared(save(tmp_path / "a.jsonl", as_jsonl(paragraphs)), tokenizer=name, val_source=str(long_text))
    assert np.array_equal(stored(corpus, "train"), [n for text in paragraphs for n in [*encode(text), eos]])
    assert np.array_equal(stored(corpus, "val"), [*encode(long_text.read_text()), eos])
    assert corpus.tokenizer.eos_id not in corpus.tokenizer.encode("<|endoftext|> </s>")


@pytest.mark.slow
def test_gpt2s_fast_form_agrees_with_its_library_on_every_character():
    tokenizer = load_tokenizer("openai-community/gpt2")
    assert tokenizer._gpt2
    codes = [code for code in range(0x110000) if code < 0x3000 or chr(code).isprintable() or code % 97 == 0]
    # Next to a contraction, a character's ids show whether it was taken for a letter, a space or neither.
    cases = [f"a{c}'s 1{c}  {c}\n" for c in map(chr, codes) if not 0xD800 <= ord(c) < 0xE000]
    cases += [c * count + end for c in " \n=a0é" for count in (2, 3, 37, 8000) for end in ("", "x", " \n ")]
    expected = tokenizer.backend.encode_batch_fast(cases)
    assert [ids.tolist() for ids in tokenizer.encode_batch(cases)] == [encoding.ids for encoding in expected]
    assert tokenizer.decode(tokenizer.encode(" " * 1_000_000 + "a")) == " " * 1_000_000 + "a"


@pytest.mark.slow
def test_tiny_shakespeare_has_nanogpts_characters_and_split(data_file):
    data_file("tiny_shakespeare.txt")
    corpus = prepared("tiny_shakespeare", tokenizer="char", val_fraction=0.1)
    assert (corpus.vocab_size, corpus.train_tokens, corpus.val_tokens) == (65, 1_003_854, 111_540)
