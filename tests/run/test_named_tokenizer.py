"""A tokenizer that would be passed over is refused, and a run's stored config names the one that it uses."""

import json

import pytest

import gptjax

pytestmark = pytest.mark.one_version


def stored_tokenizer(workdir):
    return json.loads((workdir / "config.json").read_text())["data"]["tokenizer"]


@pytest.mark.parametrize("name", ["bpe", "char", "word"])
def test_a_flag_for_another_tokenizer_than_prepared_data_has_is_refused(tmp_path, name):
    source = gptjax.prepare(gptjax.load_config("toy", {"data.tokenizer": "byte"}), tmp_path / "data").path
    with pytest.raises(gptjax.Error, match=f"data.tokenizer={name} cannot apply to the prepared data"):
        gptjax.prepare(gptjax.load_config("toy", {"data.source": source, "data.tokenizer": name}))
    assert gptjax.prepare(gptjax.load_config("toy", {"data.source": source})).tokenizer.kind == "byte"


def test_a_config_of_ones_own_is_held_to_the_models_tokenizer(unbroken):
    config = gptjax.load_config("tiny", {"train.init_from": unbroken, "data.source": unbroken.parent / "none.txt"})
    with pytest.raises(gptjax.Error, match="matches no file"):  # The shipped config's tokenizer is no obstacle.
        gptjax.prepare(config)
    config.data.tokenizer = "byte"
    with pytest.raises(gptjax.Error, match="=byte cannot apply to the trained model"):
        gptjax.prepare(config)


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["data", "model"])
def test_the_stored_config_names_it_and_the_same_command_resumes(run_file, unbroken, tmp_path, owner, capsys):
    config, workdir = gptjax.load_config(run_file), tmp_path / "run"
    if owner == "data":
        config.data.source = gptjax.prepare(config, tmp_path / "data").path
    else:
        config.train.init_from = str(unbroken)
    config.data.tokenizer = "bpe"
    for stop in (1, 2, 3):
        capsys.readouterr()
        config.train.stop_after = stop
        assert gptjax.train(config, workdir).step == stop
        assert stored_tokenizer(workdir) == ("char" if owner == "data" else str(unbroken))
        assert ("Read from" in capsys.readouterr().err) == (stop == 1)
