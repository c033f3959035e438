"""A borrowed tokenizer has the start, end and added tokens that its folder gives it, and loses no text in silence."""

import hashlib
import json
import re

import numpy as np
import pytest
import sentencepiece
import tokenizers
from corpora import as_jsonl, prepared, save, stored
from lenders import NOTES, TEMPLATE, added_files, byte_level, chat_files, latin, write

from gptjax import Error
from gptjax.data import load_tokenizer
from gptjax.data.shards import UNSCORED

CYRILLIC = "Note, Кот спит на окне."


def ids_of(tmp_path, documents=NOTES, **settings):
    """The training tokens of all these documents, with the folder `lender` for the tokenizer."""
    source, other = (
        save(tmp_path / f"{name}.jsonl", "".join(json.dumps(each) + "\n" for each in records))
        for name, records in (("a", records_of(documents)), ("b", records_of(documents[:1])))
    )
    corpus = prepared(source, val_source=str(other), **{"tokenizer": str(tmp_path / "lender")} | settings)
    return stored(corpus, "train").tolist()


def records_of(documents):
    return [each if isinstance(each, dict) else {"text": each} for each in documents]


def test_each_document_begins_with_the_start_token_once(tmp_path, small_parts):
    library = tokenizers.Tokenizer.from_file(str(write(tmp_path / "lender", chat_files()) / "tokenizer.json"))
    documents = [*NOTES[:5], " ".join(NOTES * 3)]  # The last is several passages.
    assert ids_of(tmp_path, documents) == [n for text in documents for n in [*library.encode(text).ids, 2]]
    assert load_tokenizer(tmp_path / "lender").encode("Note") == library.encode("Note").ids[1:]


def test_the_start_token_of_a_pair_is_part_of_its_prompt(tmp_path):
    library = tokenizers.Tokenizer.from_file(str(write(tmp_path / "lender", chat_files()) / "tokenizer.json"))
    prompt, answer = np.array(library.encode("Note 1\n").ids, np.uint32), library.encode("ends here").ids[1:]
    found = ids_of(
        tmp_path, [{"question": "Note 1\n", "text": "ends here"}] * 2, prompt_field="question", packing="stream"
    )
    assert found == [*(prompt | UNSCORED), *answer, 2] * 2 and prompt[0] == 1


def test_a_token_after_each_text_is_no_start_token(tmp_path):
    library = byte_level(["<pad>", "</s>"])
    library.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    library.enable_padding(direction="left", length=64)
    assert load_tokenizer(write(tmp_path, {"tokenizer.json": library.to_str()})).start_id is None


@pytest.mark.parametrize(
    "files, vocabulary, kind, eos",
    [
        (chat_files, "tokenizer.json", "huggingface", 2),
        (added_files, "tokenizer.model", "sentencepiece", 2),
        (lambda: {"tokenizer.json": byte_level(["<eos>"]).to_str()}, "tokenizer.json", "huggingface", None),
    ],
)
def test_the_first_rules_give_the_first_fingerprints_and_tokens(tmp_path, files, vocabulary, kind, eos):
    content = (write(tmp_path / "lender", files()) / vocabulary).read_bytes()
    tokenizer = load_tokenizer(tmp_path / "lender", reading_rules=1)
    assert tokenizer.fingerprint == hashlib.sha256(json.dumps([kind, eos, {}]).encode() + content).hexdigest()[:32]
    assert tokenizer.fingerprint != load_tokenizer(tmp_path / "lender").fingerprint
    documents = [*NOTES[:3], CYRILLIC * 20]
    expected = [n for text in documents for n in [*tokenizer.encode(text), eos] if n is not None]
    assert ids_of(tmp_path, documents, reading_rules=1) == expected


@pytest.mark.parametrize("files", [chat_files, added_files])
def test_all_of_it_is_saved(tmp_path, files):
    tokenizer = load_tokenizer(write(tmp_path / "lender", files()))
    tokenizer.save(tmp_path / "saved")
    again = load_tokenizer(tmp_path / "saved")
    assert (again.fingerprint, again.start_id, again.conventions) == (tokenizer.fingerprint, 1, tokenizer.conventions)
    assert np.array_equal(again.token_bytes, tokenizer.token_bytes) and again.token_bytes[again.eos_id] == 0


def test_templates_and_the_padding_token_leave_the_fingerprint_alone(tmp_path):
    files = chat_files()
    whole, bare = (write(tmp_path / "a", files), write(tmp_path / "b", {"tokenizer.json": files["tokenizer.json"]}))
    assert load_tokenizer(whole).fingerprint == load_tokenizer(bare).fingerprint
    assert load_tokenizer(whole).conventions.chat_template == TEMPLATE
    several = [{"name": "tools", "template": "other"}, {"name": "default", "template": TEMPLATE}]
    for given in (TEMPLATE, several):
        write(bare, {"tokenizer_config.json": {"chat_template": given}})
        assert load_tokenizer(bare).conventions.chat_template == TEMPLATE


@pytest.mark.parametrize("name", ["<eos>", "[EOS]", "<|end_of_text|>", "<｜end▁of▁sentence｜>"])
def test_an_end_token_is_found_by_its_name(tmp_path, name):
    write(tmp_path / "lender", {"tokenizer.json": byte_level(["<pad>", "<|end_header_id|>", name]).to_str()})
    assert ids_of(tmp_path).count(2) == len(NOTES)


def test_an_end_token_that_is_not_found_is_asked_for(tmp_path):
    library = byte_level(["<pad>", "<fin>"])
    write(tmp_path / "lender", {"tokenizer.json": library.to_str()})
    for settings in ({}, {"end_token": "<end>"}):
        with pytest.raises(Error, match=r"data.end_token to one of '<pad>', '<fin>'"):
            ids_of(tmp_path, **settings)
    assert ids_of(tmp_path, end_token="<fin>") == [n for text in NOTES for n in [*library.encode(text).ids, 1]]
    assert ids_of(tmp_path, end_token="") == [n for text in NOTES for n in library.encode(text).ids]
    assert ids_of(tmp_path, [" ".join(NOTES)]) == library.encode(" ".join(NOTES)).ids  # One document needs none.


def test_dropout_is_off(tmp_path):
    write(tmp_path / "lender", {"tokenizer.json": byte_level(["</s>"], dropout=0.5).to_str()})
    library = byte_level(["</s>"])
    assert ids_of(tmp_path) == [n for text in NOTES for n in [*library.encode(text).ids, 0]]


def test_tokens_added_to_a_sentencepiece_model(tmp_path):
    tokenizer = load_tokenizer(write(tmp_path, added_files()))
    plain = sentencepiece.SentencePieceProcessor(model_proto=latin()).encode
    assert (tokenizer.start_id, tokenizer.eos_id, tokenizer.vocab_size) == (1, 48, 50)
    assert tokenizer.encode("Note<|user|> ends<|stop|>") == [*plain("Note"), 49, *plain("ends"), 48]
    assert tokenizer.encode("<|user|>") == [49] and tokenizer.encode(NOTES[7]) == plain(NOTES[7])

    listed = {"48": {"content": "<|stop|>", "special": True}, "49": {"content": "<|user|>", "special": False}}
    write(tmp_path, {"tokenizer_config.json": {"eos_token": "<|stop|>", "added_tokens_decoder": listed}})
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.start_id, tokenizer.eos_id) == (None, 48)
    assert tokenizer.encode("<|stop|>") == plain("<|stop|>") and tokenizer.encode("<|user|>") == [49]


@pytest.mark.parametrize("layout", ["tokenizer.json", "merges.txt"])
def test_tokens_added_to_a_byte_level_tokenizer_count_if_the_model_has_rows_for_them(tmp_path, layout):
    library = byte_level(["<|endoftext|>"])
    library.save(str(tmp_path / layout)) if layout == "tokenizer.json" else library.save_model(str(tmp_path))
    write(tmp_path, {"added_tokens.json": {"<|user|>": 272, "[PAD]": 273}, "config.json": {"vocab_size": 273}})
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.vocab_size == 273 and tokenizer.eos_id == 0
    assert tokenizer.encode("<|user|>[PAD]") == [272, *library.encode("[PAD]").ids]


def test_a_large_share_of_lost_text_is_refused_with_a_way_to_go_on(tmp_path, capsys):
    source, model = save(tmp_path / "a.jsonl", as_jsonl([CYRILLIC] * 9)), str(save(tmp_path / "a.model", latin()))
    with pytest.raises(Error, match=r"loses 56\.5% .*a\.jsonl.*'о'") as refusal:  # 13 letters in 23 characters.
        prepared(source, tokenizer=model)
    share = float(re.search(r"max_lost_share=([\d.]+)\.$", str(refusal.value))[1])
    assert prepared(source, tokenizer=model, max_lost_share=share).documents == 9
    assert "loses 56.5%" in capsys.readouterr().err


def test_a_small_share_is_reported_and_none_is_not(tmp_path, capsys):
    write(tmp_path / "lender", {"tokenizer.model": latin()})
    ids_of(tmp_path)
    assert "loses" not in capsys.readouterr().err
    ids_of(tmp_path, [*NOTES, CYRILLIC])
    assert f"loses {100 * 13 / len(''.join([*NOTES, CYRILLIC])):.3g}%" in capsys.readouterr().err


def test_characters_that_are_dropped_without_a_trace_count_as_lost(tmp_path):
    library = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "</s>": 1}, []))  # It has no <unk>.
    library.decoder = tokenizers.decoders.Fuse()
    write(tmp_path / "lender", {"tokenizer.json": library.to_str()})
    with pytest.raises(Error, match=r"loses 25% .*'b'"):
        ids_of(tmp_path, ["aaba"] * 5)
