"""Chats in each form and format become whole examples, of which only the replies are scored."""

import dataclasses
import json

import numpy as np
import pytest
from chat_styles import said, save_chats, spelled, style_files, styled, sums
from corpora import as_arrow, as_parquet, contents, documents_in, prepared, save, settings, stored
from lenders import write

from gptjax import Error
from gptjax.data import TrainLoader, explain, open_corpus, prepare
from gptjax.data.shards import UNSCORED
from gptjax.data.tokenizers.tuning import for_chats

CHATS = [
    said("Be brief.", *[turn["content"] for turn in chat][1:], system=f"No. {n}") for n, chat in enumerate(sums(40))
]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


def examples(corpus, split="train"):
    """Each as text, in which what is scored is in capitals."""
    tokens = corpus.sources[0] if split == "train" else corpus.validations[0]

    def shown(number):
        text = spelled(corpus.tokenizer, [number & ~UNSCORED])
        return text.upper() if number < UNSCORED else text.lower()

    [whole] = tokens.read(np.zeros(1, int), len(tokens))
    return ["".join(map(shown, ids)) for ids in np.split(whole, tokens.lengths.cumsum()[:-1])]


def simple(chat):
    case = {"assistant": str.upper}
    return "".join(f"{m['role']}:\n" + case.get(m["role"], str.lower)(m["content"] + "⟦end⟧") for m in chat)


def sharegpt(chat):
    return [{"from": SHAREGPT[turn["role"]], "value": turn["content"]} for turn in chat]


def in_parts(chat):
    def parts(text):
        return [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}]

    return [{"role": t["role"].replace("system", "developer"), "content": parts(t["content"])} for t in chat]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


FORMS = {
    "openai.jsonl": lambda: lines({"id": "x", "prompt": "y", "messages": chat} for chat in CHATS),
    "parts.jsonl": lambda: lines({"messages": in_parts(chat), "tools": []} for chat in CHATS),
    "sharegpt.json": lambda: json.dumps([{"id": "x", "conversations": sharegpt(chat)} for chat in CHATS], indent=2),
    "wrapped.json": lambda: json.dumps({"data": [{"messages": chat} for chat in CHATS]}),
    "system.jsonl": lambda: lines({"system": c[0]["content"], "conversations": sharegpt(c[1:])} for c in CHATS),
    "joined.jsonl": lambda: lines([{"messages": c} for c in CHATS[:30]] + [{"conversations": c} for c in CHATS[30:]]),
    "bare.jsonl": lambda: lines(map(sharegpt, CHATS)),
    "lists.json": lambda: json.dumps(CHATS, indent=1),
    "nulls.parquet": lambda: as_parquet({"messages": CHATS[:20] + [sharegpt(chat) for chat in CHATS[20:]]}),
    "parts.arrow": lambda: as_arrow({"id": ["x"] * 40, "messages": [in_parts(chat) for chat in CHATS]}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_whole_examples(tmp_path, name):
    corpus = prepared(save(tmp_path / name, FORMS[name]()), val_fraction=0.2)
    held_out = examples(corpus, "val")
    assert corpus.packing == "whole" and 0 < len(held_out) < 20
    assert sorted(examples(corpus) + held_out) == sorted(map(simple, CHATS))


def test_a_column_of_turns_can_be_named(tmp_path):
    path = save(tmp_path / "a.jsonl", lines({"text": "t", "chosen": chat} for chat in CHATS))
    assert examples(prepared(path, text_field="chosen"))[0] == simple(CHATS[0])


def test_bare_lists_whose_content_has_always_been_text_stay_so_only_for_a_stored_run(tmp_path):
    path = save(tmp_path / "a.jsonl", lines(CHATS))
    assert documents_in(path)[:3] == ["No. 0", "Be brief.", "1."]
    with pytest.raises(Error, match=r"a.jsonl holds turns.*text_field=messages.*text_field=content"):
        prepared(path)
    assert prepare(settings(path), lenient=True).fingerprint == prepared(path, text_field="content").fingerprint
    assert examples(prepared(path, text_field="messages"))[:2] == [simple(chat) for chat in CHATS[:2]]


def test_a_turn_of_weight_0_is_read_but_not_scored(tmp_path):
    chat = said("a", "b", "c", "d")
    chat[1]["weight"], chat[3]["weight"] = 0, 1.0
    corpus = prepared(save_chats(tmp_path / "a.jsonl", [chat, *CHATS]))
    assert examples(corpus)[0] == "user:\na⟦end⟧assistant:\nb⟦end⟧user:\nc⟦end⟧assistant:\nD⟦END⟧"


def reply(**keys):
    return [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"} | keys]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (reply(role="narrator"), "turn 2 has the unknown role 'narrator'"),
        (said("a"), "the conversation has no assistant turn"),
        ([], "the conversation has no assistant turn"),
        (reply(weight=0), "the conversation has no assistant turn of weight 1"),
        (reply(weight=0.5), "turn 2 has the weight 0.5"),
        (reply(content=None), "turn 2 holds nothing"),
        (reply(content=[{"type": "image_url", "image_url": "a.png"}]), "turn 2 holds {'type': 'image_url'"),
        (reply(content=None, tool_calls=[{"id": "1"}]), "turn 2 uses a tool"),
        ({"messages": reply(), "tools": [{"type": "function"}]}, "tools and their calls cannot be trained on"),
        (["a", "b"], "turn 1 should be an object"),
        ({"text": "a"}, "the record should have one list of turns"),
        (reply(content="\ud800"), "the text is not valid utf-8"),
        (reply()[:1] + reply(), "the chat template refuses this conversation: Roles must take turns"),
        (
            said("a", "b", system="c")[:1] + said("a", "b", system="c"),
            "the chat template leaves out or rewrites a turn",
        ),
        (said("a", "b", system="c")[:1] + said("a", "b", system="Rhyme."), "the chat template leaves out the system's"),
    ],
)
def test_a_bad_record_is_named_with_its_line_or_counted(tmp_path, record, problem):
    path, tokenizer = (
        save_chats(tmp_path / "a.jsonl", [*CHATS[:20], record, *CHATS[20:]]),
        styled(tmp_path / "t", "mistral"),
    )
    with pytest.raises(Error) as caught:
        prepare(settings(path), tokenizer=tokenizer)
    assert str(caught.value).startswith(f"{path}, line 21: {problem}") and "data.skip_broken=true" in str(caught.value)
    corpus = prepare(settings(path, skip_broken=True), tokenizer=tokenizer)
    assert (corpus.documents, corpus.skipped) == (40, {"broken": {"count": 1, "examples": [f"{path}, line 21"]}})


def test_an_empty_reply_is_skipped_and_listed(tmp_path):
    path = save_chats(tmp_path / "a.jsonl", [*CHATS, reply(content=" ")])
    assert prepared(path).skipped == {"empty": {"count": 1, "examples": [f"{path}, line 41"]}}


def test_rows_hold_whole_conversations_though_each_turn_has_the_end_token(tmp_path):
    path = save_chats(tmp_path / "a.jsonl", [said("a" * 300, "b"), *CHATS])
    streamed = prepared(path, packing="stream", val_fraction=0.2)
    corpus = open_corpus(streamed.path, settings(path, document_masks=True))
    loader = TrainLoader(corpus, context_length=200, batch_size=40, seed=0)
    batch, found = loader.batch(1), set()
    for inputs, weights, numbers in zip(batch.inputs_BT, batch.weights_BT, batch.segments_BT, strict=True):
        scored = np.roll(weights, 1) > 0
        for number in set(numbers) - {-1}:
            texts = [spelled(corpus.tokenizer, [token]) for token in inputs[numbers == number]]
            cases = [str.upper if each else str.lower for each in scored[numbers == number]]
            found.add("".join(case(text) for case, text in zip(cases, texts, strict=True)))
    assert found == set(map(simple, CHATS)) - set(examples(corpus, "val"))
    assert "1 of " in loader.warnings()[0] and "longer than the window of 200" in loader.warnings()[0]
    assert "--config.data.packing=stream --config.data.document_masks=false" in loader.warnings()[0]
    with pytest.raises(Error, match="would hide a chat's turns"):
        prepared(path, packing="stream", document_masks=True)


def test_shares_and_parts_give_the_same_data(tmp_path, small_parts):
    path = save_chats(tmp_path / "a.jsonl", sums(300))
    for index in (1, 0):
        prepared(path, tmp_path / "shared", (index, 2))
    prepared(path, tmp_path / "alone", workers=1)
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")


def test_the_template_names_chats_but_not_text(tmp_path):
    chats, text = save_chats(tmp_path / "a.jsonl", CHATS), save(tmp_path / "a.txt", "Hello there. " * 99)
    lenders = [styled(tmp_path / str(style), style) for style in ("chatml", "qwen", None)]
    assert len({prepare(settings(text), tokenizer=each).path for each in lenders}) == 1
    for data in (settings(chats), settings("", mixture=(str(text), str(chats)))):
        corpora = [prepare(data, tokenizer=each) for each in lenders]
        assert len({corpus.fingerprint for corpus in corpora}) == 3
    first, _, base = (prepare(settings(chats), tokenizer=each) for each in lenders)
    assert prepare(settings(chats), tokenizer=base.tokenizer).path == base.path  # As when its run resumes.
    for data in (settings(first.path), settings("", mixture=(str(text), first.path))):
        assert prepare(data, tokenizer=lenders[0]).chats == first.chats
        with pytest.raises(Error, match="prepared with another chat template"):
            prepare(data, tokenizer=lenders[1])


def test_a_template_that_writes_the_date_keeps_the_day_of_its_data(tmp_path):
    data, lender = settings(save_chats(tmp_path / "a.jsonl", CHATS)), styled(tmp_path / "t", "llama")
    then = prepare(data, out=tmp_path / "then", tokenizer=for_chats(lender, "2020-02-03"))
    assert "day 03 feb 2020" in examples(then)[0]
    assert prepare(data, tokenizer=lender).fingerprint != then.fingerprint
    then.with_tokenizer(lender).tokenizer.save(tmp_path / "run")
    again = prepare(dataclasses.replace(data, tokenizer=str(tmp_path / "run")), out=tmp_path / "again")
    assert again.fingerprint == then.fingerprint


def test_chats_and_text_validate_one_another(tmp_path):
    chats, text = save_chats(tmp_path / "a.jsonl", CHATS), save(tmp_path / "a.txt", "Hello")
    assert stored(prepared(chats, val_source=str(text)), "val").tolist() == [*b"Hello", 256]
    assert examples(prepared(text, val_source=str(chats)), "val") == [simple(chat) for chat in CHATS]


def test_the_account_shows_one_conversation_and_what_is_scored(tmp_path, capsys):
    lender = write(tmp_path / "lender", style_files(None))
    data = settings(save_chats(tmp_path / "a.jsonl", sums(40)[1:]), tokenizer=str(lender))
    explain(prepare(data), data)
    account = capsys.readouterr().err
    assert "came without a chat template" in account
    assert [line.strip() for line in account.partition("Example:")[2].splitlines()] == [
        r'[not scored] <s> "User:\n1+1?" </s> "Assistant:\n"',
        '[scored] "2." </s>',
        r'[not scored] "User:\nAnd 2?" </s> "Assistant:\n"',
        '[scored] "It is 3." </s>',
    ]
