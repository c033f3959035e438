"""Every `data` setting, against every kind of source: it changes the data, or is refused, or draws a warning."""

import dataclasses
import shutil
from pathlib import Path

import pytest
from corpora import as_jsonl, as_llmc, as_parquet, prepared, prose, save, settings

import gptjax
from gptjax import Error
from gptjax.config import Config, DataConfig, build, resolve
from gptjax.data import prepare

pytestmark = pytest.mark.one_version
ROOT = Path(__file__).parents[3]
DOCUMENTS = [f"é {text}" for text in prose(40, words=8)]
NAMING = {"source", "mixture", "weights"}
OF_THE_MACHINE = {"tfds_dir", "workers", "cache_gb"}  # They say how to work, and can change no token.
OTHER = {
    **{"val_source": "held.txt", "val_fraction": 0.3, "max_tokens": 100, "max_val_tokens": 2, "fit_to_run": True},
    **{"format": "csv", "encoding": "cp1252", "text_field": "other", "prompt_field": "other", "csv_quotes": False},
    **{"skip_broken": True, "tokenizer": "unigram", "vocab_size": 300, "sample_chars": 99, "document_masks": True},
    **{"prompt_template": "{other}: ", "separator": "\\n", "token_dtype": "uint32", "csv_header": False},
    **{"end_token": "</s>"},
}
FIELDS = ("text_field", "prompt_field", "prompt_template")
OF_THE_RUN = {"reading_rules", "packing", "max_lost_share", "val_sets"}  # They suit any data, or only permit.
WARNED = {"fit_to_run"}  # There is nothing left to prepare.


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(Path("held.txt"), "held out")
    save(Path("a.txt"), "\n".join(DOCUMENTS))
    save(Path("a.jsonl"), "".join(f'{{"text": "{text}", "other": "{text[::-1]}"}}\n' for text in DOCUMENTS))
    save(Path("a.bin"), as_llmc(list(range(257)) * 3))
    prepared("a.jsonl", "prepared")


@pytest.mark.parametrize("mixed", [False, True])
def test_every_key_is_applied_to_prepared_data_or_refused(sources, capsys, mixed):
    where = {"mixture": ("prepared", "prepared")} if mixed else {}
    plain = prepared("prepared", **where).fingerprint
    for key in {field.name for field in dataclasses.fields(DataConfig)} - NAMING - OF_THE_MACHINE - OF_THE_RUN:
        changes = where | {key: OTHER[key]} | ({"max_tokens": 100} if key == "fit_to_run" else {})
        try:
            applied = prepared("prepared", **changes).fingerprint != plain
            assert applied or (key in WARNED and f"data.{key}=" in capsys.readouterr().err), key
        except Error as error:
            assert f"data.{key}={OTHER[key]!r} has no effect" in str(error)
            assert prepare(settings("prepared", **changes), lenient=True).fingerprint == plain


@pytest.mark.parametrize(
    ("source", "refused"),
    [
        ("a.txt", {*FIELDS, "token_dtype"}),
        ("a.jsonl", {"separator", "token_dtype"}),
        ("a.bin", {*FIELDS, "encoding", "separator"}),
    ],
)
def test_a_reading_key_changes_the_tokens_or_is_refused(sources, source, refused):
    plain = prepared(source).fingerprint
    refused = refused | {"csv_quotes", "csv_header"}
    for key in {*FIELDS, *refused, "encoding", "separator", "val_source", "val_fraction", "max_tokens"}:
        if key in refused:
            with pytest.raises(Error, match=f"data.{key}=.* has no effect, since {source}"):
                prepared(source, **{key: OTHER[key]})
        else:
            assert prepared(source, **{key: OTHER[key]}).fingerprint != plain, key


def test_a_key_need_apply_to_only_one_source(sources):
    assert prepared("unused", mixture=("a.txt", "a.jsonl", "prepared"), prompt_field="other").documents == 81
    assert (
        prepared(save(Path("nameless"), as_parquet({"a": DOCUMENTS, "b": DOCUMENTS})), text_field="b").documents == 40
    )
    with pytest.raises(Error, match="prompt_field='other' has no effect"):
        prepared("unused", mixture=("a.txt", "prepared"), prompt_field="other")


def test_a_key_that_another_overrules_is_refused_or_draws_a_warning(sources, capsys):
    with pytest.raises(Error, match=r"val_fraction=0\.3 has no effect"):
        prepared("a.txt", val_source="held.txt", val_fraction=0.3)
    with pytest.raises(Error, match="format='json' has no effect"):
        prepared("python_stdlib", format="json")
    with pytest.raises(Error, match="end_token='</s>' has no effect"):
        prepared("a.txt", end_token="</s>")
    prepared("a.txt", vocab_size=300, sample_chars=99)
    assert capsys.readouterr().err.count("has no effect, since data.tokenizer=byte") == 2


def test_what_the_data_was_prepared_with_is_no_conflict(sources, capsys):
    options = {"val_source": "held.txt", "max_tokens": 900, "max_val_tokens": 2, "prompt_field": "other"}
    options |= {"tokenizer": "word", "vocab_size": 50, "sample_chars": 999, "skip_broken": True}
    first = prepared("a.jsonl", "out", **options)
    assert prepared("out", **options).fingerprint == first.fingerprint
    assert prepared("out", tokenizer="out/tokenizer", max_tokens=10**6).fingerprint == first.fingerprint
    assert "Warning" not in capsys.readouterr().err


def test_released_data_refuses_what_shows_and_warns_of_the_rest(tmp_path, capsys):
    old = shutil.copytree(ROOT / "tests/fixtures/0.1.0/prepared", tmp_path / "old")
    prepared(old, tokenizer="bpe", vocab_size=320, val_fraction=0.2)
    assert capsys.readouterr().err.count("Warning: data.val_fraction=0.2") == 1
    for changes in ({"prompt_field": "day"}, {"vocab_size": 321}, {"max_tokens": 1000}, {"tokenizer": "byte"}):
        with pytest.raises(Error, match=f"data.{min(changes)}="):
            prepared(old, **{"tokenizer": "bpe"} | changes)


def test_every_shipped_config_takes_any_prepared_data(tmp_path):
    corpus = prepared(save(tmp_path / "a.jsonl", as_jsonl(DOCUMENTS)), tmp_path / "out", val_fraction=0.2)
    for path in (ROOT / "configs").glob("*.py"):
        names = [path.stem, *[f"{path.stem}:full"] * ('"full"' in path.read_text())]
        for name in [f"{path.stem}:{depth}" for depth in (2, 4, 12)] if "depth" in path.read_text() else names:
            config = resolve(build(Config, gptjax.load_config(name, {"data.source": corpus.path})))
            masked = prepared(corpus.path, document_masks=config.data.document_masks)  # A fingerprint covers them.
            assert prepare(config.data).fingerprint == masked.fingerprint
