"""Records and texts of every shape give their documents, or a message whose flags make them do so."""

import csv
import json
import re
import shlex

import numpy as np
import pytest
from corpora import as_arrow, as_llmc, as_parquet, documents_in, prepared, save, settings, stored
from hypothesis import given, strategies

from gptjax import Error
from gptjax.config import DataConfig, build
from gptjax.data.preparation.passages import documents
from gptjax.data.sources import decoding
from gptjax.data.sources.file import File
from gptjax.data.sources.listing import find_files
from gptjax.data.sources.readers import Reader

SQUAD = [
    {
        "title": "Gulls",
        "paragraphs": [
            {
                "context": "Gulls nest on cliffs.",
                "qas": [
                    {"question": "Who nests?", "answers": [{"text": "Gulls", "start": 0}]},
                    {"question": "When?", "answers": []},
                    {"question": "Where?", "answers": [{"text": "cliffs", "start": 14}, {"text": "on", "start": 11}]},
                ],
            },
            {"context": "Gulls eat fish.", "qas": [{"question": "What?", "answers": [{"text": "fish", "start": 10}]}]},
        ],
    },
    {"title": "Dunes", "paragraphs": [{"context": "Dunes move.", "qas": []}]},
]
CONTEXTS = ["Gulls nest on cliffs.", "Gulls eat fish.", "Dunes move."]
QUESTIONS = [
    ("Gulls nest on cliffs.\nWho nests?\n", "Gulls"),
    ("Gulls nest on cliffs.\nWhere?\n", "cliffs"),
    ("Gulls nest on cliffs.\nWhere?\n", "on"),
    ("Gulls eat fish.\nWhat?\n", "fish"),
]
SUMS = [{"question": "2+2?", "answer": 4}, {"question": "1-1?", "answer": 0}]
TASKS = [{"instruction": "Reverse.", "input": "fig", "output": "gif"}]
CHAT = [{"from": "human", "value": "Open?"}, {"from": "gpt", "value": "Until 4."}]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def columns(records):
    return {name: [record[name] for record in records] for name in records[0]}


FORMS = {
    "a.jsonl": lines,
    "a.json": lambda records: json.dumps({"version": "1", "data": records}),
    "a.parquet": lambda records: as_parquet(columns(records)),
    "a.arrow": lambda records: as_arrow(columns(records)),
}


def reader_of(path, **more):
    data = build(DataConfig, {"source": str(path), **more}, "data.")
    return Reader(find_files(str(path), data)[0], data)


def pairs(reader):
    return [(prompt, "".join(pieces)) for pieces, prompt in documents(reader)]


def suggested(message, index=0):
    """The settings on one line of a message, as a shell would pass them on."""
    line = re.findall(r"--config\..*", str(message))[index]
    return dict(flag.removeprefix("--config.data.").split("=", 1) for flag in shlex.split(line))


def refusal(path, **more):
    with pytest.raises(Error) as raised:
        pairs(reader_of(path, **more))
    return str(raised.value)


@pytest.mark.parametrize("name", FORMS)
def test_nested_fields_are_listed_and_walked(tmp_path, name):
    path = save(tmp_path / name, FORMS[name](SQUAD))
    message = refusal(path)
    assert re.search(r"\n  paragraphs\.qas\.question +'Who nests\?', 'When\?'\n", message)
    assert pairs(reader := reader_of(path, **suggested(message))) == QUESTIONS
    prompt = ("paragraphs.context", "paragraphs.qas.question")
    assert reader.fields == ("paragraphs.qas.answers.text", prompt, ("title", "paragraphs.qas.answers.start"))
    assert documents_in(path, **suggested(message, 1)) == CONTEXTS
    assert documents_in(path, text_field="Paragraphs.Context", prompt_field="title")[-1] == "DunesDunes move."
    assert suggested(refusal(path, prompt_field="title")) == {"text_field": "paragraphs.qas.answers.text"}
    assert "no field 'paragraphs' that holds text" in refusal(path, text_field="paragraphs")


def test_a_path_may_begin_at_the_object_around_the_records(tmp_path):
    path = save(tmp_path / "a.json", json.dumps({"data": SQUAD}))
    assert documents_in(path, text_field="data.paragraphs.context") == CONTEXTS


@pytest.mark.parametrize("name", FORMS)
def test_a_column_of_that_very_name_wins(tmp_path, name):
    path = save(tmp_path / name, FORMS[name]([{"a": {"b": "inner", "c.d": "dotted"}, "a.b": "column"}]))
    assert documents_in(path, text_field="a.b") == ["column"]
    assert documents_in(path, text_field="a.c.d") == ["dotted"]


def test_a_field_that_only_later_records_show(tmp_path):
    path = save(tmp_path / "a.jsonl", lines([{"notes": []}] * 20 + [{"notes": [{"body": "late"}]}, {"notes": [{}]}]))
    assert "line 22: the record has no 'body'" in refusal(path, text_field="notes.body")
    assert documents_in(path, text_field="notes.body", skip_broken=True) == ["late"]


def test_lists_beside_the_text_are_joined_or_paired(tmp_path):
    quiz = {"options": ["a", "b"], "key": "b", "qa": {"q": ["1?", "2?"], "a": ["1", "2"]}, "three": ["x", "y", "z"]}
    path = save(tmp_path / "a.jsonl", lines([quiz]))
    assert pairs(reader_of(path, prompt_field="options", text_field="key")) == [("a\nb", "b")]
    assert pairs(reader_of(path, prompt_field="qa.q", text_field="qa.a")) == [("1?", "1"), ("2?", "2")]
    assert "which of 3 values of 'three' go with 2 texts" in refusal(path, prompt_field="three", text_field="qa.a")


def test_records_as_tfds_gives_them():
    record = {"context": b"caf\xc3\xa9", "qa": {"text": np.array([b"x", b"y"], object), "start": np.array([3, 5])}}
    file = File("tfds", 1, "", records=lambda: iter([record | {"label": np.array(7)}]))
    data = settings("tfds:a", prompt_template="{context} {qa.start} {label} ", text_field="qa.text")
    assert pairs(Reader(file, data)) == [("café 3 7 ", "x"), ("café 5 7 ", "y")]


@pytest.mark.parametrize("name", [*FORMS, "a.csv"])
def test_numbers_are_text(tmp_path, name):
    path = save(tmp_path / name, FORMS[name](SUMS) if name in FORMS else "question,answer\n2+2?,4\n1-1?,0\n")
    assert pairs(reader_of(path, **suggested(refusal(path)))) == [("2+2?", "4"), ("1-1?", "0")]
    assert documents_in(path, prompt_field="question") == ["2+2?4", "1-1?0"]


def test_a_number_keeps_its_spelling(tmp_path):
    path = save(tmp_path / "a.jsonl", "".join(f'{{"text": {n}}}\n' for n in ("2.50", "1e3", "true", "NaN", "9" * 30)))
    assert documents_in(path) == ["2.50", "1e3", "true", "9" * 30]
    assert documents_in(save(tmp_path / "a.parquet", as_parquet({"text": np.float32([0.1])}))) == ["0.1"]


def test_a_field_that_belongs_in_the_prompt_is_not_dropped_in_silence(tmp_path):
    path = save(tmp_path / "a.jsonl", lines(TASKS))
    for message in (refusal(path), refusal(path, prompt_field="instruction")):
        assert pairs(reader_of(path, **suggested(message))) == [("Reverse.\nfig\n", "gif")]
    reader = reader_of(path, prompt_field="instruction", **suggested(message, 1))
    assert pairs(reader) == [("Reverse.", "gif")]
    assert "leaves 'input'" in reader.notes[0]


def test_a_template_takes_fields_and_nothing_else(tmp_path):
    path = save(tmp_path / "a.jsonl", lines([{"a b": "{output}\\n", "output": "!"}]))
    assert pairs(reader_of(path, prompt_template="{{{a b}}}\\t\\\\n\n")) == [("{{output}\\n}\t\\n\n", "!")]
    for template in ("{output.__class__}", "{output[0]}", "{0}"):
        assert "has no field" in refusal(path, prompt_template=template)


@pytest.mark.parametrize(
    "bad",
    [
        *({"prompt_template": template} for template in ("", "plain", "{}", "{a", "a}", "{a!r}", "{a:>999999999}")),
        {"prompt_template": "{a}", "prompt_field": "a"},
        *({"separator": ""}, {"token_dtype": "int8"}, {"reading_rules": 0}, {"reading_rules": 3}),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(bad):
    with pytest.raises(Error, match=f"data.{next(iter(bad))}"):
        DataConfig(**bad)


@pytest.mark.parametrize(
    ("name", "content", "message", "first_rules"),
    [
        (
            "a.jsonl",
            lines([{"id": "c0", "conversations": ["Open?", "Until 4."]}]) * 2,
            "holds conversations",
            ["c0", "c0"],
        ),
        ("a.jsonl", lines([{"messages": [{"role": "user", "content": "Hi"}]}]), "no assistant turn", ["Hi"]),
        ("a.json", json.dumps({"data": SQUAD}), "not plain", ["Gulls", "Dunes"]),
        ("a.jsonl", lines([{"doc_id": "d1", "input_ids": [5, 6]}]), "input_ids  5, 6", ["d1"]),
        ("a.csv", "sum,target\n2 plus two,4\n", "not plain", ["2 plus two"]),
        ("a.csv", "problem,result\n2 plus two,4\n", "not plain", ["2 plus two"]),
        ("a.csv", "a dog ran\nthe cat sat\n", "line 1 looks like data", ["the cat sat"]),
        ("a.csv", "emma\nava\n", "line 1 looks like data", ["ava"]),
    ],
    ids=["chat", "one chat", "nested", "ids", "answer", "question", "sentences", "names"],
)
def test_an_unsafe_guess_is_refused_but_stands_under_the_first_rules(tmp_path, name, content, message, first_rules):
    assert message in refusal(path := save(tmp_path / name, content))
    assert documents_in(path, reading_rules=1) == first_rules


def test_what_the_first_rules_skipped_stays_skipped_under_them(tmp_path):
    save(tmp_path / "a.jsonl", lines([{"text": "one"}, {"text": 2}, {"text": ["three"]}]))
    save(tmp_path / "b.arrow", as_arrow({"text": ["four"]}))
    assert documents_in(tmp_path, text_field="text", skip_broken=True) == ["one", "2", "three", "four"]
    assert documents_in(tmp_path, text_field="text", skip_broken=True, reading_rules=1) == ["one"]


def test_a_chat_with_a_text_column_is_text(tmp_path):
    assert documents_in(save(tmp_path / "a.jsonl", lines([{"messages": CHAT, "text": "whole"}]))) == ["whole"]


def test_a_list_is_many_documents_only_if_it_is_named(tmp_path):
    path = save(tmp_path / "a.jsonl", lines([{"text": ["one", "two"]}]))
    assert documents_in(path, **suggested(refusal(path))) == ["one", "two"]


@pytest.mark.parametrize(
    ("content", "more"),
    [
        ("a dog ran\nthe cat, sat\n1\n", {}),
        ('7;a dog ran\n8;"the cat, sat"\n9;1\n', {}),
        ('ham, a dog ran\nspam, "the cat, sat"\nham, 1\n', {"text_field": "2"}),
    ],
)
def test_a_table_without_a_header(tmp_path, content, more):
    path = save(tmp_path / "a.csv", content)
    assert suggested(re.search("If the file has no header.*", refusal(path))[0]) == {"csv_header": "false"}
    assert documents_in(path, csv_header=False, **more) == ["a dog ran", "the cat, sat", "1"]


def test_each_line_is_a_document(tmp_path):
    path = save(tmp_path / "a.txt", "\ufeffemma\r\n\n ava \nmia\u2028lee".encode())
    assert documents_in(path, format="lines") == ["emma", " ava ", "mia\u2028lee"]
    assert "line 2: the text is not valid" in refusal(save(path, b"emma\nzo\xeb\nava\n"), format="lines")
    assert documents_in(path, format="lines", skip_broken=True) == ["emma", "ava"]


@given(
    strategies.text("ab<>\n", max_size=30), strategies.sampled_from(["<>", "<a<", "\n\n"]), strategies.integers(1, 9)
)
def test_a_separator_is_found_wherever_a_read_ends(tmp_path_factory, text, separator, size):
    path = save(tmp_path_factory.getbasetemp() / "parted.txt", text.replace("\n", "\r\n"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "READ_CHARS", size)
        found = documents_in(path, separator=separator.replace("\n", "\\n"))
    assert found == [part for part in re.split(separator + "\n?", text) if part.strip()]


def test_a_bad_byte_between_separators_costs_one_document(tmp_path):
    path = save(tmp_path / "a.txt", b"one\n%\nzo\xeb\n%\ntwo\n")
    assert "line 3: the text is not valid" in refusal(path, separator="%")
    assert documents_in(path, separator="%", skip_broken=True) == ["one\n", "two\n"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("A hen.\n<|endoftext|>\nA dog.\n<|endoftext|>\n", ["A hen.\n", "A dog.\n"]),
        ("emma\nava\n" * 60, ["emma", "ava"] * 60),
        ("A line of prose.\nAnd one more.\n\n" * 60, None),
    ],
    ids=["marker", "lines", "prose"],
)
def test_a_text_that_seems_to_be_many_gets_a_note(tmp_path, content, expected):
    reader = reader_of(path := save(tmp_path / "a.txt", content))
    assert pairs(reader) == [("", content)] and reader.fields is None
    assert [documents_in(path, **suggested(note)) for note in reader.notes] == [expected] * bool(expected)
    assert pairs(reader := reader_of(path, separator="***")) and "does not occur" in reader.notes[0]


@pytest.mark.parametrize("ids", [[464, 3797, 3332, 13], [1, 2, 3, 64], [128_000, 70_000, 791, 13]])
def test_wide_token_files_are_never_read_as_narrow(tmp_path, ids):
    path = save(tmp_path / "train.bin", np.array(ids * 99, "<u4").tobytes())
    with pytest.raises(Error, match="32-bit") as raised:
        list(reader_of(path))
    assert np.concatenate(list(reader_of(path, **suggested(raised.value)))).tolist() == ids * 99
    for asked in (suggested(raised.value, 1), {"reading_rules": 1}):
        assert np.concatenate(list(reader_of(path, **asked))).tolist() == np.fromfile(path, "<u2").tolist()


def test_a_width_that_the_file_belies_is_refused(tmp_path):
    for content in (as_llmc([5, 6]), np.array([5, 60], "<u2").tobytes()):
        with pytest.raises(Error, match=r"eave data\.token_dtype out"):
            list(reader_of(save(tmp_path / "a.bin", content), token_dtype="uint32"))


@pytest.mark.parametrize("source", ["char", "char/train.bin"])
def test_nanogpts_characters_need_their_own_tokenizer(tmp_path, source):
    text = "to be, or not to be\n" * 20
    ids = [sorted(set(text)).index(letter) for letter in text]
    save(tmp_path / "char/train.bin", np.array(ids, "<u2").tobytes())
    save(tmp_path / "char/meta.pkl", f"cos\nmkdir\n(V{tmp_path}/loaded\ntR.")
    for tokenizer in ("byte", "char"):
        with pytest.raises(Error, match=r"ids of characters.*--config\.data\.tokenizer=char"):
            prepared(tmp_path / source, tokenizer=tokenizer)
    own = prepared(save(tmp_path / "input.txt", text), tokenizer="char")
    corpus = prepared(tmp_path / source, tokenizer=f"{own.path}/tokenizer")
    assert text.startswith(corpus.tokenizer.decode(stored(corpus, "train"))) and corpus.train_tokens > 390
    assert prepared(tmp_path / source, reading_rules=1).complete
    assert not (tmp_path / "loaded").exists()


def count_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            return len(list(csv.DictReader(file)))
        return sum(1 for _ in file) if path.suffix == ".jsonl" or path.name == "names.txt" else 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("tiny_shakespeare.txt", "frankenstein.txt", "wikitext2_valid.txt", "wikitext2_test.txt", "names.txt"),
        *("lambada_test.jsonl", "blimp_sample.jsonl", "gsm8k_test.jsonl", "e2e_dev.csv", "e2e_test.csv"),
        "chinchilla_runs.csv",
    ],
)
def test_public_data_prepares_with_the_flags_that_its_message_gives(data_file, name):
    path = data_file(name)
    try:
        pairs(reader := reader_of(path))
        asked = suggested(reader.notes[0]) if reader.notes else {}
    except Error as error:
        asked = suggested(error)
    assert prepared(path, **asked).documents == count_of(path)
    assert ("prompt_field" in asked) >= name.startswith(("gsm8k", "e2e"))


@pytest.mark.parametrize("asked", [None, "uint32"])
def test_ids_of_64_bits_are_refused(tmp_path, asked):
    path = save(tmp_path / "train.bin", np.arange(1, 500, dtype="<i8").tobytes())
    with pytest.raises(Error, match="64-bit"):
        list(reader_of(path, token_dtype=asked))


@pytest.mark.parametrize("record", [{"source": "web", "input_ids": [1, 2]}, {"title": "Gulls", "selftext": None}])
def test_a_label_is_not_taken_for_a_text_that_does_not_show(tmp_path, record):
    with pytest.raises(Error, match="not plain which field"):
        list(reader_of(save(tmp_path / "a.jsonl", lines([record] * 20))))


def test_a_part_of_the_prompt_that_only_later_records_have_is_kept(tmp_path):
    path = save(tmp_path / "a.jsonl", lines([{"instruction": "Greet.", "output": "Hi"}] * 200 + TASKS))
    with pytest.raises(Error, match="leaves 'input'") as raised:
        list(reader_of(path, prompt_field="instruction"))
    found = pairs(reader_of(path, **suggested(raised.value)))
    assert found == [("Greet.\n\n", "Hi")] * 200 + [("Reverse.\nfig\n", "gif")]
