"""Files whose names make splits are trained on, validated on or left out. Ordinary corpora stay whole."""

import pytest
from corpora import as_jsonl, as_parquet, prepared, prose, save, settings, texts

from gptjax import Error
from gptjax.data.sources.file import File
from gptjax.data.sources.splits import divide, find_splits
from gptjax.system.files import as_path, write_atomic

pytestmark = pytest.mark.one_version
TRAIN, VAL, TEST = (prose(8, seed=seed) for seed in range(3))


def divided(names):
    files = [File(f"/home/test/train/{name}", 100, "") for name in names.split("|")]
    train, validation, left_out = divide(files, settings("unused"))
    groups = train, validation, [file for found in left_out.values() for file in found]
    return ["|".join(file.path.removeprefix("/home/test/train/") for file in group) for group in groups]


@pytest.mark.parametrize(
    ("train", "validation", "left_out"),
    [
        ("train.jsonl", "", "test.jsonl"),
        ("Train.CSV", "Valid.csv.gz", ""),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt|README"),
        ("simple_wiki.train", "simple_wiki.dev", "simple_wiki.test"),
        ("trainset.csv", "devset.csv", "testset_w_refs.csv"),
        ("train-v2.0.json", "dev-v2.0.json", "evaluate.py"),
        ("TinyStories-train.txt", "TinyStories-valid.txt", ""),
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", ""),
        ("data/train-00000-of-00002-0a1b2c3d4e5f6a7b.parquet", "", "data/test-00000-of-00001-ffee00aa11bb22cc.parquet"),
        ("train-00000-of-00001.parquet", "", "test-00000-of-00001.parquet|unsupervised-00000-of-00001.parquet"),
        ("a/train_sft.parquet|b/train_gen.parquet", "", "a/test_sft.parquet|b/test_gen.parquet"),
        ("train.tsv", "dev_matched.tsv", "test_matched.tsv"),
        ("train/00.jsonl.zst|train/01.jsonl.zst", "val.jsonl.zst", "test.jsonl.zst"),
        ("data/train/a.md|data/train/test.txt", "data/dev/b.md", "data/test/train.txt"),
        ("train_100M/a.train", "dev/a.dev", "test/a.test"),
        ("split=train/0.parquet", "", "split=test/0.parquet"),
        ("wiki/train.txt|books/emma.txt", "wiki/val.txt", "wiki/test.txt"),
    ],
)
def test_the_usual_spellings(train, validation, left_out):
    assert divided("|".join(filter(None, (train, validation, left_out)))) == [train, validation, left_out]


@pytest.mark.parametrize(
    "names",
    [
        "train.py|test_x.py|test.py|eval.py",
        "src/model.py|train/loop.py|test/test_loop.py",
        "a.py|b.py|c.py|d.py|data/train.json|data/test.json",
        "docs/train.md|docs/test.md",
        "The Last Train.txt|The Last Test.txt",
        "the_last_train.txt|the_acid_test.txt",
        "train_times.txt|test_results.txt|notes.txt",
        "constraint.txt|contest.txt",
        "train.txt|test.txt|boat.txt|plane.txt|car.txt",
        "test.jsonl",
        "wiki_valid.txt|wiki_test.txt",
        "train-0.jsonl|train-1.jsonl|extra.jsonl",
    ],
)
def test_an_ordinary_corpus_stays_whole(names):
    assert divided(names) == [names, "", ""]


@pytest.mark.parametrize("place", ["folder", "glob", "bucket", "hub"])
def test_each_split_goes_to_its_place(place, tmp_path, request):
    splits = {"train": TRAIN, "validation": VAL, "test": TEST}
    files = {f"data/{name}-00000-of-00001.parquet": as_parquet({"text": rows}) for name, rows in splits.items()}
    files["README.md"] = b"A card."
    if place == "hub":
        request.getfixturevalue("web").files = {f"owner/set/{name}": content for name, content in files.items()}
        source = "hf://datasets/owner/set"
    else:
        root = as_path(request.getfixturevalue("bucket") if place == "bucket" else tmp_path)
        for name, content in files.items():
            write_atomic(root / name, content)
        source = f"{root}/*/*.parquet" if place == "glob" else root
    corpus = prepared(source)
    assert (texts(corpus, "train"), texts(corpus, "val")) == (TRAIN, VAL)


@pytest.fixture
def folder(tmp_path):
    for name, rows in {"train": TRAIN, "val": VAL, "test": TEST}.items():
        save(tmp_path / f"set/{name}.jsonl", as_jsonl(rows))
    return tmp_path / "set"


def test_what_is_named_on_purpose_is_read(folder):
    for source in (folder / "test.jsonl", folder / "*test*"):
        assert texts(prepared(source, val_source=str(folder / "val.jsonl")), "train") == TEST
    corpus = prepared(folder, val_source=str(folder / "test.jsonl"))
    assert (texts(corpus, "train"), texts(corpus, "val")) == (TRAIN, TEST)
    assert texts(prepared(folder / "test.jsonl", val_source=str(folder)), "val") == VAL


def test_the_first_rules_know_no_splits(folder):
    assert prepared(folder, reading_rules=1).documents == len(TRAIN + VAL + TEST)


def test_the_standard_library_has_no_splits():
    assert find_splits(settings("python_stdlib"))[1:] == ([], {})


def test_a_bare_name_on_the_hub_gets_the_form_that_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Error, match=r"write hf://datasets/openai/gsm8k\.$"):
        prepared("openai/gsm8k")
    (tmp_path / "data").mkdir()
    for slip in ("data/novels", "dta/novel.txt"):
        with pytest.raises(Error, match="matches no file") as refusal:
            prepared(slip)
        assert "hf://" not in str(refusal.value)


@pytest.mark.slow
def test_what_datasets_saves_to_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": TRAIN, "validation": VAL, "test": TEST, "unsupervised": TEST}
    tables = {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in splits.items()}
    datasets.DatasetDict(tables).save_to_disk(tmp_path / "set", num_shards=dict.fromkeys(splits, 2))
    datasets.load_from_disk(tmp_path / "set").map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("set/train/cache-*.arrow"))
    corpus = prepared(tmp_path / "set")
    assert (texts(corpus, "train"), texts(corpus, "val")) == (TRAIN, VAL)
    assert texts(prepared(tmp_path / "set/test", val_source=str(tmp_path / "set/train")), "train") == TEST
