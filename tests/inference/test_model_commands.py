"""`sample`, `eval` and `export` on the command line."""

import io
import json
import re
import shlex
import sys

import pytest
from small_models import small_model

import gptjax
from gptjax.main import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_model().export(tmp_path_factory.mktemp("model")).path


@pytest.fixture
def run(folder, capsys, monkeypatch):
    monkeypatch.setattr("gptjax.system.runtime.configure", lambda allocator: None)

    def run(command, *flags, status=0):
        assert main([command, f"--model={folder}", *flags]) == status
        return capsys.readouterr()

    return run


def greedy(prompt):
    return small_model().generate(prompt, 100, temperature=0)


def test_sample(run):
    assert run("sample", "--prompt=ab", "--temperature=0").out == f"ab{greedy('ab')}\n"
    lines = run("sample", "--prompt=ab", "--num_samples=3", "--seed=1", "--top_k=9", "--stop=x", "--json").out
    texts = small_model().generate(["ab"] * 3, seed=1, top_k=9, stop="x")
    assert list(map(json.loads, lines.splitlines())) == [{"prompt": "ab", "text": text} for text in texts]
    text = small_model().generate("ab", temperature=0, repetition_penalty=2)
    assert run("sample", "--prompt=ab", "--temperature=0", "--repetition_penalty=2").out == f"ab{text}\n"
    assert text != greedy("ab")


@pytest.mark.parametrize("encoding, ending", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_prompt_from_stdin(run, monkeypatch, encoding, ending):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"é{ending}b{ending}".encode(encoding))))
    assert json.loads(run("sample", "--temperature=0", "--json").out) == {"prompt": "é\nb", "text": greedy("é\nb")}


def test_the_interactive_prompt_outlives_a_mistake(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("€\nab\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    out, err = run("sample", "--temperature=0")
    assert out == f"ab{greedy('ab')}\n" and "'€'" in err


def test_eval(run, tmp_path):
    (tmp_path / "a.txt").write_text("the cat sat")
    expected = small_model().evaluate(tmp_path / "a.txt", limit=7)
    assert json.loads(run("eval", f"--data={tmp_path}", "--limit=7", "--json").out) == vars(expected)
    assert f"{expected.bits_per_byte:.4f}" in run("eval", f"--data={tmp_path}", "--limit=7").out


def test_eval_takes_the_flags_that_a_message_gives_and_short_ones(run, tmp_path):
    (path := tmp_path / "a.csv").write_text("context,question,answer\nthe cat,what sat,a cat\n")
    pasted = shlex.split(re.search("--config.*", run("eval", f"--data={path}", status=2).err)[0])
    expected = small_model().evaluate(path, prompt_template="{context}\n{question}\n")
    assert json.loads(run("eval", f"--data={path}", *pasted, "--json").out) == vars(expected)
    short = ["--csv_header=false", "--skip_broken", "--prompt_field=1", "--text_field=3", "--json"]
    assert (expected.tokens, json.loads(run("eval", f"--data={path}", *short).out)["tokens"]) == (5, 11)


def test_export(run, tmp_path):
    result = json.loads(run("export", f"--out={tmp_path}/a", "--quantize=int8", "--json").out)
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert result == {"path": f"{tmp_path}/a", "bytes": size} and gptjax.load(result["path"]).quantization == "int8"


@pytest.mark.parametrize(
    "flags, message",
    [
        (["sample", "--prompt=a€"], "'€' (U+20AC)"),
        (["sample", "--prompt=a", "--num_samples=0"], "num_samples=0"),
        (["sample", "--prompt=a", "--num_samples=1000000000000"], "1 to 1,000,000"),
        (["sample", "--prompt=a", f"--max_new_tokens={10**30}"], "at most 10,000,000"),
        (["eval", "--tasks=a", f"--num_fewshot={10**30}"], "at most 10,000"),
        (["sample", "--prompt=a", "--model=./absent"], "no model at ./absent"),
        (["sample", "--prompt=a", "--model=./absent", "--max_new_tokens=-1"], "max_new_tokens=-1"),
        (["sample", "--prompt=a", "--checkpoint=best"], "not a work directory"),
        (["eval", "--data=./absent.txt"], "absent.txt"),
        (["eval", "--tasks=a", "--stride=3"], "--stride goes with --data"),
        (["eval", "--tasks=,"], "No task"),
        (["eval"], "--data"),
    ],
)
def test_a_mistake_gets_one_message(run, flags, message):
    out, err = run(*flags, status=2)
    assert not out and message in err and err.count("\n") == 1


def test_tasks_without_the_harness_say_how_to_install_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "pip install" in run("eval", "--tasks=lambada_openai", status=2).err
