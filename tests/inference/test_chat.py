"""Conversations, in Python and on the command line. Expected replies come from uncached logits, or transformers."""

import inspect
import io
import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest
from hub import require_hub
from small_models import CHAT_CONTEXT, chat_model, random_text, small_model, watch_prefills

import gptjax
from gptjax.inference.conversation import Conversation, fitted
from gptjax.inference.options import check_options
from gptjax.main import main, parse

GREEDY = {"max_new_tokens": 12, "temperature": 0}
FLAGS = ["--max_new_tokens=12", "--temperature=0"]


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def prompt_of(messages):
    """The template, written out."""
    tokenizer = chat_model().tokenizer
    ids = [[*tokenizer.encode(f"{each['role'][0]} {each['content']}"), tokenizer.eos_id] for each in messages]
    return [token for turn in ids for token in turn] + tokenizer.encode("a ")


def expected(messages, count=12):
    lm, tokens, made = chat_model(), prompt_of(messages), []
    while len(made) < count:
        text = tokens + made
        token = lm.logits([text + [0] * (CHAT_CONTEXT - len(text))])[0, len(text) - 1].argmax()
        if token == lm.tokenizer.eos_id:
            break
        made.append(int(token))
    return lm.tokenizer.decode(made)


def replies(*questions, system=None):
    texts = []
    for question in questions:
        texts += [question, expected(turns(*texts, question, system=system))]
    return texts[1::2]


def test_chat_takes_the_options_of_generate():
    lm, messages = chat_model(), turns("hello", "yes", "and now", system="be kind")
    reply = expected(messages)
    assert lm.chat(messages, **GREEDY) == reply != lm.chat(messages, repetition_penalty=3, **GREEDY)
    assert lm.chat(messages, stop=reply[3:5], **GREEDY) == reply[: reply.index(reply[3:5])]
    drawn = [lm.chat(messages, 20, temperature=2, top_k=9, top_p=0.9, seed=seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ("hello", {}, "list of messages"),
        (turns("a"), {"beams": 2}, "no option beams"),
        (turns("a"), {"repetition_penalty": 0}, "repetition_penalty=0"),
        (turns("a"), {"repetition_penalty": float("nan")}, "repetition_penalty=nan"),
        (turns("a" * 300), {}, "takes 305 tokens"),
    ],
)
def test_a_mistake_is_refused(messages, options, message):
    with pytest.raises(gptjax.Error, match=message):
        chat_model().chat(messages, **options)


def test_a_turn_prefills_only_its_new_tokens(monkeypatch):
    conversation, prefilled, before = chat_model().conversation("be kind"), watch_prefills(monkeypatch), 0
    questions = ["hello", "and then", "why", "so be it"]
    for question, reply in zip(questions, replies(*questions, system="be kind"), strict=True):
        prefilled.clear()
        assert "".join(conversation.stream(question, **GREEDY)) == reply
        prompt = prompt_of(conversation.messages[:-1])
        assert prefilled == prompt[before:-1]
        before = len(prompt) + len(reply) - (conversation.cut == "max_new_tokens")


def test_a_reply_that_is_broken_off_stays_as_far_as_it_came():
    conversation = chat_model().conversation()
    broken = conversation.stream("hello", **GREEDY)
    begun = next(broken) + next(broken)
    unread = conversation.stream("never mind", **GREEDY)
    assert "".join(conversation.stream("why", **GREEDY)) == expected(turns("hello", begun, "why"))
    for stale in broken, unread:
        with pytest.raises(gptjax.Error, match="later reply"):
            next(stale)
    assert conversation.messages[:-1] == turns("hello", begun, "why")


@pytest.mark.parametrize(
    ("lengths", "limit", "kept"),
    [
        ([10, 10, 10, 10, 17], 20, 5),  # 80 tokens leave just room for 20.
        ([10, 10, 10, 10, 18], 20, 3),
        ([10, 10, 10, 10, 17], 10**6, 1),  # Half of the context is room enough.
        ([1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 30], 20, 5),  # Down to 60 tokens, and not just to 80.
        ([10, 10, 25, 25, 10], 20, 3),  # But the turn before stays if it can.
        ([10, 10, 88], 20, 1),
    ],
)
def test_the_oldest_whole_turns_make_room_for_the_reply(lengths, limit, kept, capsys):
    texts = [random_text(length, seed) for seed, length in enumerate(lengths)]
    messages, prompt = fitted(chat_model().tokenizer, 100, turns(*texts, system="abc"), limit)
    assert messages == turns(*texts[-kept:], system="abc") and prompt == prompt_of(messages)
    assert ("dropped" in capsys.readouterr().err) == (kept < len(texts))


def test_a_reply_ends_with_the_context(capsys):
    messages = turns(random_text(CHAT_CONTEXT - 8))
    assert chat_model().chat(messages, **GREEDY) == expected(messages, 3)
    assert "reply was cut" in capsys.readouterr().err


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_model().export(tmp_path_factory.mktemp("chat")).path


@pytest.fixture
def chat(folder, capsys, monkeypatch):
    monkeypatch.setattr("gptjax.system.runtime.configure", lambda allocator: None)

    def chat(content, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert main(["chat", f"--model={folder}", *FLAGS, *flags]) == status
        return capsys.readouterr()

    return chat


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_each_line_of_stdin_is_a_turn(chat, encoding, ending):
    out, err = chat(ending.join(["hé", "", " ", "why"]).encode(encoding), "--json", "--system=be kind")
    texts = replies("hé", "why", system="be kind")
    lines = [{"prompt": "hé", "text": texts[0]}, {"prompt": "why", "text": texts[1]}]
    assert list(map(json.loads, out.splitlines())) == lines
    assert err.count("cut at --max_new_tokens=12") == sum(len(text) == 12 for text in texts) > 0


def test_a_bad_line_is_named_and_the_conversation_goes_on(chat):
    out, err = chat(b"hello\ncaf\xe9\n" + b"a" * 300 + "\n€\nwhy\n".encode(), status=2)
    assert out == "".join(f"{text}\n" for text in replies("hello", "why"))
    errors = [line for line in err.splitlines() if line.startswith("Error")]
    for number, (line, cause) in enumerate(zip(errors, ["not UTF-8", "Shorten it", "'€'"], strict=True), 2):
        assert f"Line {number} " in line and cause in line


def test_a_full_context_drops_turns_with_a_note(chat):
    questions = [random_text(90, seed).replace("\n", " ") for seed in range(3)]
    out, err = chat("\n".join(questions).encode(), "--json", "--system=be kind")
    texts = [json.loads(line)["text"] for line in out.splitlines()]
    assert texts[2] == expected(turns(questions[1], texts[1], questions[2], system="be kind"))
    assert err.count("the oldest turn is dropped") == 1


def test_what_can_never_work_is_refused_before_the_weights_are_read(chat, tmp_path, monkeypatch):
    plain = small_model().export(tmp_path).path
    monkeypatch.setattr("gptjax.storage.stored.StoredModel.read_layers", lambda *_: pytest.fail("They were read."))
    for flag, message in [
        (f"--model={plain}", "no chat template"),
        (f"--system={'a' * 300}", "system message takes 308 tokens"),
        ("--repetition_penalty=-1", "repetition_penalty=-1"),
    ]:
        out, err = chat(b"hello", flag, status=2)
        assert not out and message in err and err.count("\n") == 1


def test_the_command_and_python_have_the_same_defaults():
    flags, stream = vars(parse(["chat", "--model=m"])), inspect.signature(Conversation.stream).parameters
    assert all(flags[key] == stream[key].default for key in inspect.signature(check_options).parameters)
    assert flags["max_new_tokens"] == inspect.signature(gptjax.LanguageModel.chat).parameters["max_new_tokens"].default


@pytest.mark.slow
def test_a_terminal_outlives_ctrl_c_and_ends_at_ctrl_d(folder):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "gptjax.main", "chat", f"--model={folder}", *FLAGS]
    options = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "dumb"}}

    def shown_until(end="\n> "):
        shown = b""
        while end.encode() not in shown:
            assert select.select([ours], [], [], 300)[0], shown
            shown += os.read(ours, 4096)
        return shown.decode().replace("\r", "")

    process = subprocess.Popen(command, **options)
    os.close(theirs)
    try:
        assert "Ctrl-D" in shown_until()
        os.write(ours, b"half a")
        shown_until("half a")
        process.send_signal(signal.SIGINT)
        shown_until()
        for question, reply in zip(["hello", "why"], replies("hello", "why"), strict=True):
            os.write(ours, f"{question}\n".encode())
            assert shown_until().startswith(f"{question}\n{reply}\n")
        os.write(ours, b"\x04")
        assert process.wait() == 0
    finally:
        process.kill()
        os.close(ours)


@pytest.mark.slow
@pytest.mark.optimized
def test_smollm2s_greedy_replies_equal_those_of_transformers(monkeypatch):
    transformers = pytest.importorskip("transformers")
    require_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    conversation, prefilled, texts = gptjax.load(name).conversation(), watch_prefills(monkeypatch), []
    for question in "What is the capital of France?", "And of Japan?", "Write a poem about both.", "Thanks! 🙂":
        given = tokenizer.apply_chat_template(turns(*texts, question), add_generation_prompt=True, return_tensors="pt")
        made = theirs.generate(**given, max_new_tokens=24, do_sample=False)[0, given.input_ids.shape[1] :]
        prefilled.clear()
        reply = "".join(conversation.stream(question, 24, temperature=0))
        assert reply == tokenizer.decode(made, skip_special_tokens=True)
        assert not texts or len(prefilled) <= len(tokenizer.encode(question)) + 12  # The markers and the roles.
        texts += [question, reply]
    assert "Paris" in texts[1] and "Tokyo" in texts[3]


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [0.7, 1.3])
def test_the_repetition_penalty_is_that_of_transformers(penalty, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    lm, prompts = chat_model(), ["the cat", "a"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(lm.export(tmp_path, format="hf").path)
    texts = []
    for ids in map(lm.tokenizer.encode, prompts):
        made = theirs.generate(torch.tensor([ids]), max_new_tokens=30, do_sample=False, repetition_penalty=penalty)
        texts.append(lm.tokenizer.decode(made[0, len(ids) :]))
    options = {"temperature": 0, "repetition_penalty": penalty}
    assert lm.generate(prompts, 30, **options) == texts != lm.generate(prompts, 30, temperature=0)
    assert "".join(lm.stream(prompts[0], 30, **options)) == texts[0]
