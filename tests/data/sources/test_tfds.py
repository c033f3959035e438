"""Real TensorFlow Datasets, built here without TensorFlow."""

import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from corpora import AWKWARD, as_jsonl, documents_in, prepared, prose, save, settings, texts
from small_models import stored_model

from gptjax import Error
from gptjax.data.sources.tfds import tfds_files
from gptjax.data.tokenizers.kinds import ByteTokenizer
from gptjax.inference import LanguageModel
from gptjax.main import main
from gptjax.system import tfds_internals
from gptjax.system.files import as_path

pytestmark = pytest.mark.slow
SPLITS = {"train": AWKWARD + prose(50), "validation": prose(5, seed=1)}


@pytest.fixture(scope="module")
def builder_class():
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True

    class LittleCorpus(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.2.0")

        def _info(self):
            features = {
                "title": tfds.features.Text(),
                "text": tfds.features.Text(),
                "stars": tfds.features.Scalar(np.int64),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(found) for split, found in SPLITS.items()}

        def _generate_examples(self, found):
            for index, text in enumerate(found):
                yield index, {"title": f"No. {index}", "text": text, "stars": index}

    return LittleCorpus


FORMATS = ["parquet", "tfrecord"] + ["array_record"] * (sys.platform == "linux")


def convert(parquet, folder, form):
    """Copies a dataset into another format, as `stored_corpus`, a name that no class has."""
    import pyarrow.parquet

    version = shutil.copytree(next(parquet.glob("*_corpus/*")), folder / "stored_corpus/1.2.0")
    (version / "built_by_gptjax.txt").unlink(missing_ok=True)
    for path in list(version.glob("*.parquet-*")):
        target = version / f"stored_{path.name.partition('_')[2].replace('.parquet-', f'.{form}-')}"
        if form == "parquet":
            path.rename(target)
            continue
        if form == "tfrecord":  # TFDS writes these only with TensorFlow. TensorBoard's logs share the framing.
            from tensorboardX.record_writer import RecordWriter as Writer
        else:
            from array_record.python.array_record_module import ArrayRecordWriter as Writer
        writer = Writer(str(target))
        for example in pyarrow.parquet.read_table(path).column(0).to_pylist():
            writer.write(example)
        writer.close()
        path.unlink()
    info = json.loads((version / "dataset_info.json").read_text())
    save(version / "dataset_info.json", json.dumps(info | {"name": "stored_corpus", "fileFormat": form}))
    return folder


@pytest.fixture(scope="module", params=FORMATS)
def built(request, builder_class, tmp_path_factory):
    import tensorflow_datasets as tfds

    builder = builder_class(data_dir=(folder := tmp_path_factory.mktemp("tfds")), file_format="parquet")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=3))
    return convert(folder, tmp_path_factory.mktemp("tfds"), request.param)


def numbered(name, generate, **info):
    """Registers a dataset of that name, whose train split is what `generate(download_manager)` yields."""
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
    members = {
        "__module__": __name__,
        "VERSION": tfds.core.Version("1.2.0"),
        "_info": lambda self: tfds.core.DatasetInfo(builder=self, features=features, **info),
        "_split_generators": lambda self, manager: {"train": self._generate_examples(generate(manager))},
        "_generate_examples": lambda self, found: ((index, {"text": text}) for index, text in enumerate(found)),
    }
    return type(name, (tfds.core.GeneratorBasedBuilder,), members)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """100,000 records in four shards, which we build, shuffling on the disk as for a dataset of gigabytes."""
    from tensorflow_datasets.core.utils.shard_utils import ShardConfig

    numbered("LargeCorpus", lambda _: map(str, range(100_000)))
    folder = tmp_path_factory.mktemp("tfds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardConfig, "get_number_shards", lambda *_, **__: 4)
        patch.setitem(tfds_internals.SHUFFLING, "MAX_MEM_BUFFER_SIZE", 100_000)
        assert len(tfds_files("tfds:large_corpus", settings("unused", tfds_dir=str(folder)))) == 4
    return folder


@pytest.mark.parametrize("form", FORMATS)
def test_every_one_of_100_000_records_arrives(large, tmp_path, form):
    from tensorflow_datasets.core.hashing import Hasher

    files = tfds_files("tfds:stored_corpus", settings("unused", tfds_dir=str(convert(large, tmp_path, form))))
    shuffled = sorted(range(100_000), key=Hasher("train").hash_key)  # As TFDS orders them in memory.
    assert [int(record["text"]) for file in files for record in file.records()] == shuffled


@pytest.mark.parametrize("change", [-1, 1])
def test_a_count_that_differs_from_the_metadata_is_refused(built, tmp_path, change):
    path = shutil.copytree(built, tmp_path / "copy") / "stored_corpus/1.2.0/dataset_info.json"
    info = json.loads(path.read_text())
    lengths = next(split for split in info["splits"] if split["name"] == "train")["shardLengths"]
    held, lengths[1] = int(lengths[1]), str(int(lengths[1]) + change)
    save(path, json.dumps(info))
    with pytest.raises(Error, match=rf"00001-of-00003.* holds {held} .* {held + change}\b"):
        prepared("tfds:stored_corpus", tfds_dir=str(tmp_path / "copy"), skip_broken=True)


def test_a_dataset_that_was_built_short_is_built_again_and_strands_no_run(tmp_path, capsys):
    lines, source, place = [f"Line {n}." for n in range(1000)], "tfds:short_corpus:train[:250]", tmp_path / "my sets"
    builder = numbered("ShortCorpus", lambda _: lines, disable_shuffling=True)(data_dir=place, file_format="parquet")
    builder.download_and_prepare()  # As version 0.1.0 did.
    kept = lines[:100] + lines[200:300] + lines[500:550]
    assert documents_in(source, tfds_dir=str(place), reading_rules=1) == kept
    old = prepared(source, tfds_dir=str(place), reading_rules=1)
    assert "Warning: tfds:short_corpus:train[:250] was built short" in capsys.readouterr().err

    with pytest.raises(Error, match="holds 400 of its 1,000 records") as refusal:
        prepared(source, tfds_dir=str(place))
    move, build = (shlex.split(command) for command in str(refusal.value).splitlines()[-1].split(" && "))
    subprocess.run(move, check=True)
    assert main([*build[1:], "--config.data.tokenizer=byte"]) == 0
    assert documents_in("tfds:short_corpus", tfds_dir=str(place)) == lines
    assert prepared(source, tfds_dir=str(place)).fingerprint != old.fingerprint

    shutil.rmtree(old.path)
    assert prepared(source, tfds_dir=str(place), reading_rules=1).fingerprint == old.fingerprint
    assert "A new run would read them all" in capsys.readouterr().err


def test_a_builder_may_copy_and_walk_files(tmp_path):
    def generate(manager):
        from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as tf

        tf.io.gfile.makedirs(tmp_path / "copies/deep")
        tf.io.gfile.copy(manager.download(str(tmp_path / "a.txt")), tmp_path / "copies/deep/b.txt")
        for folder, _, names in tf.io.gfile.walk(tmp_path / "copies"):
            yield from (Path(folder, name).read_text() for name in names)
        tf.io.gfile.rmtree(tmp_path / "copies")

    numbered("CopiedCorpus", generate)
    with pytest.raises(Error, match=r"could not build copied_corpus \(FileNotFoundError.*`tfds build copied_corpus --"):
        documents_in("tfds:copied_corpus", tfds_dir=str(tmp_path / "tfds"))
    save(tmp_path / "a.txt", "From a disk.")
    assert documents_in("tfds:copied_corpus", tfds_dir=str(tmp_path / "tfds")) == ["From a disk."]
    assert not (tmp_path / "copies").exists()


def test_a_dataset_that_needs_beam_gets_the_command(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setitem(sys.modules, "apache_beam", None)
    numbered("BeamCorpus", lambda _: tfds.core.lazy_imports.apache_beam.Create(["a"]))
    command = "pip install apache-beam && gptjax prepare --config=tiny --config.data.source=tfds:beam_corpus --config"
    with pytest.raises(Error, match=re.escape(f"{command}.data.tfds_dir={tmp_path}")):
        prepared("tfds:beam_corpus", tfds_dir=str(tmp_path))


def test_a_built_dataset_gives_the_same_shards_as_a_file(built, tmp_path):
    corpus = prepared("tfds:stored_corpus", val_source="tfds:stored_corpus:validation", tfds_dir=str(built))
    train, val = (save(tmp_path / f"{split}.jsonl", as_jsonl(found)) for split, found in SPLITS.items())
    assert corpus.fingerprint == prepared(train, val_source=str(val)).fingerprint
    assert "tensorflow" not in sys.modules


def test_a_dataset_validates_on_its_own_split_unless_one_is_named(builder_class, tmp_path):
    def found(source, **more):
        corpus = prepared(source, tfds_dir=str(tmp_path), **more)
        return corpus.documents, texts(corpus, "val") == SPLITS["validation"]

    assert found("tfds:little_corpus") == found("tfds:little_corpus:1.2.0")
    assert texts(prepared("tfds:little_corpus", tfds_dir=str(tmp_path)), "train") == SPLITS["train"]
    assert found("tfds:little_corpus")[1]
    assert found("tfds:little_corpus:train") == found("tfds:little_corpus", reading_rules=1) == (56, False)
    lm = LanguageModel(stored_model(tokenizer=ByteTokenizer()))
    scored = lm.evaluate("tfds:little_corpus", tfds_dir=str(tmp_path))
    assert scored.bytes == len("".join(SPLITS["validation"]).encode())
    assert "only tfds:little_corpus:validation is scored" in scored.notes[0]


def test_versions_slices_and_fields(built):
    titles = documents_in("tfds:stored_corpus:1.2.0:train[10:40]", tfds_dir=str(built), text_field="title")
    assert titles == [f"No. {index}" for index in range(10, 40)]
    with pytest.raises(Error, match=r"no split 'test'. Choose from: train, validation"):
        prepared("tfds:stored_corpus:test", tfds_dir=str(built))


def test_a_damaged_file_is_refused(built, tmp_path):
    folder = shutil.copytree(built, tmp_path / "copy")
    path = sorted(folder.glob("*/*/*-train.*-of-*3"))[1]
    save(path, path.read_bytes()[:200])
    with pytest.raises(Error, match=f"Cannot read .*{path.name}"):
        prepared("tfds:stored_corpus", tfds_dir=str(folder))


def test_only_array_record_files_need_that_package(built, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)  # As on macOS.
    if any(built.glob("*/*/*.array_record-*")):
        with pytest.raises(Error, match="build the dataset as Parquet"):
            documents_in("tfds:stored_corpus", tfds_dir=str(built))
    else:
        assert documents_in("tfds:stored_corpus", tfds_dir=str(built)) == SPLITS["train"]


def test_a_dataset_on_a_bucket(built, bucket):
    for path in built.glob("stored_corpus/*/*"):
        (as_path(bucket) / "tfds" / path.relative_to(built)).write_bytes(path.read_bytes())
    assert documents_in("tfds:stored_corpus", tfds_dir=f"{bucket}/tfds") == SPLITS["train"]


def test_a_dataset_is_built_when_first_needed(builder_class, tmp_path, capsys):
    assert documents_in("tfds:little_corpus:validation", tfds_dir=str(tmp_path)) == SPLITS["validation"]
    assert not capsys.readouterr().out


def test_a_dataset_of_the_catalogue_is_downloaded_and_built(web, tmp_path, monkeypatch):
    """The example in docs/data.md, by TFDS's own builder, from an archive with the original's layout."""
    from tensorflow_datasets.datasets.imdb_reviews import imdb_reviews_dataset_builder

    archive, reviews = io.BytesIO(), prose(9)
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for index, folder in enumerate(["train/pos", "train/neg", "test/pos", *["train/unsup"] * 6]):
            tar.add(save(tmp_path / "review", reviews[index]), f"aclImdb/{folder}/{index}_7.txt")
    web.files["aclImdb_v1.tar.gz"] = archive.getvalue()
    monkeypatch.setattr(imdb_reviews_dataset_builder, "_DOWNLOAD_URL", f"{web.url}/aclImdb_v1.tar.gz")
    options = {"tfds_dir": str(tmp_path / "tfds"), "val_source": "tfds:imdb_reviews:test"}
    corpus = prepared("tfds:imdb_reviews:unsupervised", **options)
    assert (sorted(texts(corpus, "train")), texts(corpus, "val")) == (reviews[3:], [reviews[2]])


def test_a_dataset_that_is_unpacked_and_globbed_is_built(web, tmp_path, monkeypatch):
    from tensorflow_datasets.datasets.lm1b import lm1b_dataset_builder as lm1b

    archive, lines = io.BytesIO(), ["naïve one", "two", "three"]
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for pattern, line in zip([lm1b._TRAIN_FILE_FORMAT] * 2 + [lm1b._HELDOUT_FILE_FORMAT], lines, strict=True):
            tar.add(save(tmp_path / "line", line + "\n"), pattern.replace("*", str(len(line))))
    web.files["lm1b.tar.gz"] = archive.getvalue()
    monkeypatch.setattr(lm1b, "_DOWNLOAD_URL", f"{web.url}/lm1b.tar.gz")
    assert sorted(documents_in("tfds:lm1b", tfds_dir=str(tmp_path / "tfds"))) == lines[:2]


def test_an_unknown_dataset_gets_a_message(builder_class, tmp_path):
    with pytest.raises(Error, match=r"no dataset little_corpos.*Did you mean little_corpus"):
        prepared("tfds:little_corpos", tfds_dir=str(tmp_path))
