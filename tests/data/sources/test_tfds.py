"""Real TensorFlow Datasets, built here without TensorFlow."""

import io
import json
import shutil
import sys
import tarfile

import numpy as np
import pytest
from corpora import AWKWARD, as_jsonl, documents_in, prepared, prose, save, texts

from gptjax import Error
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


@pytest.fixture(scope="module", params=["parquet", "tfrecord"] + ["array_record"] * (sys.platform == "linux"))
def built(request, builder_class, tmp_path_factory):
    """A folder that holds the dataset as `stored_corpus`, a name that no class has."""
    import tensorflow_datasets as tfds

    folder = tmp_path_factory.mktemp("tfds")
    builder = builder_class(data_dir=folder, file_format=request.param.replace("tfrecord", "parquet"))
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=3))
    version = (folder / "little_corpus").rename(folder / "stored_corpus") / "1.2.0"
    for path in version.glob("little_corpus-*"):
        path.rename(version / path.name.replace("little", "stored"))
    info = json.loads((version / "dataset_info.json").read_text()) | {"name": "stored_corpus"}
    if request.param == "tfrecord":  # TFDS writes these only with TensorFlow. TensorBoard's logs share the framing.
        import pyarrow.parquet
        from tensorboardX.record_writer import RecordWriter

        for path in list(version.glob("*.parquet-*")):
            writer = RecordWriter(str(path).replace(".parquet-", ".tfrecord-"))
            for example in pyarrow.parquet.read_table(path).column(0).to_pylist():
                writer.write(example)
            writer.close()
            path.unlink()
    save(version / "dataset_info.json", json.dumps(info | {"fileFormat": request.param}))
    return folder


def test_a_built_dataset_gives_the_same_shards_as_a_file(built, tmp_path):
    corpus = prepared("tfds:stored_corpus", val_source="tfds:stored_corpus:validation", tfds_dir=str(built))
    train, val = (save(tmp_path / f"{split}.jsonl", as_jsonl(found)) for split, found in SPLITS.items())
    assert corpus.fingerprint == prepared(train, val_source=str(val)).fingerprint
    assert "tensorflow" not in sys.modules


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
