"""`prepare` says what it read, on a cache hit too, and briefly for a source of any size."""

import json
import shutil
from pathlib import Path

import pytest
from corpora import as_jsonl, prose, save

from gptjax.main import main

pytestmark = pytest.mark.one_version


@pytest.fixture
def say(tmp_path, monkeypatch, capsys):
    """Gives the lines on stderr, with their spaces squeezed, and the JSON."""
    monkeypatch.chdir(tmp_path)

    def prepare(source, *flags, **settings):
        options = [f"--config.data.{key}={value}" for key, value in {"source": source, **settings}.items()]
        assert main(["prepare", "--config=tiny", "--json", *options, *flags]) == 0
        printed = capsys.readouterr()
        return [" ".join(line.split()) for line in printed.err.splitlines()], json.loads(printed.out)

    return prepare


def test_the_files_the_fields_and_an_example(say):
    for split in ("train", "dev", "test"):
        rows = [{"id": number, "question": f"Which {split}?\n", "answer": f"No. {number}"} for number in range(3)]
        save(Path(f"set/{split}.jsonl"), "".join(json.dumps(row) + "\n" for row in rows))
    expected = [
        "Training: train.jsonl",
        "Validation: dev.jsonl",
        "Left out: test.jsonl (the test split)",
        "Field: 'answer', after a prompt from 'question'; left out: 'id'",
        'Example: [not scored] "Which train?\\n"',
        '[scored] "No. 0" <end>',
    ]
    options = {"tokenizer": "byte", "prompt_field": "question"}
    for source, flags in [("set", []), ("set", []), ("set", ["--out=out"]), ("out", [])]:
        lines, result = say(source, *flags, **options)
        at = lines.index(f"Read from {source}:") + 1
        assert lines[at : at + len(expected)] == expected
        assert "packed whole" in lines[at + len(expected)]
        (read,) = result["sources"]
        assert read["left_out"] == {"the test split": {"files": 1, "names": ["test.jsonl"]}}
        assert read["fields"] == [{"text": "answer", "prompt": ["question"], "left_out": ["id"]}]
        assert read["example"][1] == {"text": "No. 0", "scored": True}
    Path("set/test.jsonl").unlink()  # The tokens are the same, and come from the cache.
    lines, _ = say("set", **options)
    assert lines[0].startswith("Using") and expected[2] not in lines


def test_it_is_short_for_many_files_and_long_documents(say):
    save(Path("many/0000.txt"), "Start \x1b[2J\x9b[bold]" + "word " * 100_000)
    for number in range(1, 1000):
        save(Path(f"many/{number:04d}.txt"), f"Note {number}" * (number % 2))
    lines, result = say("many", tokenizer="byte")
    assert "Training: 0000.txt, 0001.txt, 0002.txt and 997 more" in lines
    (example,) = [line for line in lines if line.startswith("Example")]
    assert example.startswith('Example: [scored] "Start \\u001b[2J\\x9b[bold]word ') and example.endswith('" ...')
    assert len("".join(lines)) < 1500 and len(json.dumps(result)) < 2000


def test_each_source_of_a_mixture_and_its_notes(say):
    save(Path("a.txt"), "One.<|endoftext|>Two.")
    save(Path("b.jsonl"), as_jsonl(prose(9)))
    lines, result = say("unused", "--out=out", tokenizer="byte", mixture='["a.txt", "b.jsonl"]')
    assert [line for line in lines if line.startswith("Read")] == ["Read from a.txt:", "Read from b.jsonl:"]
    assert any(line.startswith("Note:") and "data.separator" in line for line in lines)
    for sources in (result["sources"], say("out")[1]["sources"]):
        assert [read["train"]["names"] for read in sources] == [["a.txt"], ["b.jsonl"]]


def test_released_data_shows_an_example_alone(say):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/0.1.0/prepared", "old")
    (read,) = say("old")[1]["sources"]
    assert (read["train"], read["fields"]) == (None, [])
    assert read["example"][0]["text"]


@pytest.mark.parametrize(
    ("names", "doubted"),
    [
        ("train.en valid.en", "valid.en"),
        ("TrainData.txt TestData.txt", "TestData.txt"),
        ("data.txt test.txt", "test.txt"),
        ("model.py test_model.py", None),
        ("a_test.txt b_test.txt", None),
    ],
)
def test_a_file_that_is_named_as_held_out_is_not_trained_on_in_silence(say, tmp_path, names, doubted):
    for seed, name in enumerate(names.split()):
        save(tmp_path / "in" / name, "\n\n".join(prose(20, seed=seed)))
    notes = [line for line in say("in", tokenizer="byte")[0] if "named like a held-out split" in line]
    assert [f": {doubted}. If" in note for note in notes] == [True] * bool(doubted)
