"""A LoRA run from end to end: what it stores, how it goes on, and how it knows its base model."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from runs import finish, metrics, spawn, spawn_hosts
from safetensors.numpy import load_file, save_file

import gptjax
from gptjax.storage.fingerprints import fingerprint, whole_fingerprint
from gptjax.storage.run.workdir import Workdir

LORA = {"train__lora_rank": 2, "train__steps": 6, "optimizer__learning_rate": 0.02}
TOKENS = np.arange(12)[None]


@pytest.fixture(scope="module")
def project(train, unbroken, tmp_path_factory):
    """A folder with a base model, a finished run, and its twin that paused."""
    folder = tmp_path_factory.mktemp("lora")
    gptjax.load(unbroken).export(folder / "base", "hf")
    train(folder / "whole", train__init_from=folder / "base", **LORA)
    train(folder / "paused", train__init_from=folder / "base", train__stop_after=3, **LORA)
    return folder


@pytest.fixture
def moved(project, tmp_path):
    """A copy, while the original is out of reach."""
    yield shutil.copytree(hidden := project.rename(project.with_name("hidden")), tmp_path / "moved")
    hidden.rename(project)


def test_a_checkpoint_holds_only_the_factors_and_the_model_is_the_merged_one(project):
    index = json.loads((project / "whole/checkpoints/6/_METADATA").read_text())["tree_metadata"]
    arrays = [name for name in index if "blocks" in name or "embedding" in name or "head" in name]
    assert len(arrays) == 3 * 2 * 6 and all("'lora'" in name for name in arrays)  # Weights and two moments.

    lm, base = gptjax.load(project / "whole"), gptjax.load(project / "base")
    assert lm.parameters == base.parameters and not np.allclose(lm.logits(TOKENS), base.logits(TOKENS), atol=0.01)
    change = lm.params["blocks"][1]["mlp"]["up"]["kernel"] - base.params["blocks"][1]["mlp"]["up"]["kernel"]
    assert np.linalg.matrix_rank(change, tol=1e-5) == 2
    data = Workdir(project / "whole").read_record()["data"]["path"]
    assert lm.evaluate(data).loss == pytest.approx(metrics(project / "whole")[-1]["val_loss"], abs=1e-5)


def test_it_resumes_and_branches_exactly_after_moving_with_its_base(moved, train):
    expected, stored = gptjax.load(moved / "whole").logits(TOKENS), gptjax.stored_config(moved / "paused")
    gptjax.train(gptjax.stored_config(moved / "branch", {"train.branch_from": f"{moved}/paused@3"}), moved / "branch")
    gptjax.train(stored, moved / "paused")
    assert metrics(moved / "paused") == metrics(moved / "whole")
    shutil.rmtree(moved / "whole")
    for name in ("branch", "paused"):
        np.testing.assert_array_equal(gptjax.load(moved / name).logits(TOKENS), expected)


@pytest.mark.one_version
def test_a_missing_or_changed_base_is_refused_until_the_run_is_told_where_it_is(moved, train):
    expected = gptjax.load(moved / "whole").logits(TOKENS)
    kept = (moved / "base").rename(moved / "kept")
    with pytest.raises(gptjax.Error, match=r"needs the model that it began from.*is missing.*init_from=MODEL"):
        gptjax.load(moved / "whole")

    weights = load_file(file := shutil.copytree(kept, moved / "base") / "model.safetensors")
    weights["transformer.h.1.mlp.c_fc.weight"][3, 5] += 1e-3
    save_file(weights, file, metadata={"format": "pt"})
    for use in (
        lambda: gptjax.load(moved / "whole"),
        lambda: gptjax.train(None, moved / "paused"),
        lambda: train(moved / "whole", train__init_from=moved / "base", **LORA),
    ):
        with pytest.raises(gptjax.Error, match="base has another fingerprint"):
            use()
    assert len(metrics(moved / "paused")) == 3

    assert gptjax.train(gptjax.stored_config(moved / "whole", {"train.init_from": kept}), moved / "whole").step == 6
    np.testing.assert_array_equal(gptjax.load(moved / "whole").logits(TOKENS), expected)


def test_one_changed_value_in_a_large_tensor_changes_the_bases_fingerprint(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    found = []
    for value in (0, 1):
        save_file({"w": np.float32(np.arange(2**20) == 100_000) * value}, tmp_path / "model.safetensors")
        found.append((fingerprint(str(tmp_path)), whole_fingerprint(str(tmp_path))))
    assert found[0][0] == found[1][0] and found[0][1] != found[1][1]


@pytest.mark.one_version
def test_a_base_that_is_a_run_may_train_on_and_may_itself_be_lora(project, run_file, train, tmp_path):
    first = shutil.copytree(project / "paused", tmp_path / "first")
    more = {"train.init_from": first, "train.lora_rank": 1, "train.steps": 2, "model.context_length": 12}
    more |= {"train.trainable": ["blocks.mlp.*", "final_norm.scale"], "train.diagnostics_every": 2}
    seen = []
    gptjax.train(gptjax.load_config(run_file, more), tmp_path / "second", on_eval=lambda lm, _: seen.append(lm))
    longer = {"train.steps": 30, "optimizer.warmup_steps": 4, "train.stop_after": 4}
    gptjax.train(gptjax.stored_config(first, longer), first)
    lm = gptjax.load(tmp_path / "second")
    np.testing.assert_allclose(lm.logits(TOKENS), seen[0].logits(TOKENS), atol=1e-5)
    before = gptjax.load(f"{first}@3").params
    same = {name: np.array_equal(before[name], lm.params[name]) for name in ("head", "token_embedding")}
    assert all(same.values()) and (before["final_norm"]["scale"] != lm.params["final_norm"]["scale"]).all()
    assert min(metrics(tmp_path / "second")[-1]["layers"]["grad_norm"]) > 0


@pytest.mark.one_version
def test_what_lora_cannot_do_is_refused(project, train, tmp_path):
    with pytest.raises(gptjax.Error, match=r"lora_rank=2 tunes a trained model\. Name one in train\.init_from"):
        train(tmp_path / "run", **LORA)
    with pytest.raises(gptjax.Error, match=r"train\.lora_rank is 2 there, 4 here"):
        train(project / "paused", train__init_from=project / "base", **LORA | {"train__lora_rank": 4})
    branch = {"train.branch_from": f"{project}/paused@3", "train.lora_alpha": 4}
    with pytest.raises(gptjax.Error, match=r"cannot change train\.lora_alpha"):
        gptjax.train(gptjax.stored_config(tmp_path / "run", branch), tmp_path / "run")


@pytest.mark.slow
def test_on_a_mesh_and_then_on_two_hosts_it_is_the_same_run(project, run_file, tmp_path):
    flags = [f"--config={run_file}", f"--workdir={tmp_path}", f"--config.train.init_from={project}/base"]
    flags += [f"--config.{key.replace('__', '.')}={value}" for key, value in LORA.items()]
    cube = "--config.mesh.fsdp=2", "--config.mesh.tensor=2"
    finish(spawn(*flags, *cube, "--config.train.stop_after=3", devices=8))
    finish(*spawn_hosts(*flags, "--config.mesh.fsdp=4"))
    assert metrics(tmp_path) == [pytest.approx(line, abs=1e-4) for line in metrics(project / "whole")]
    ours, expected = (gptjax.load(run).params for run in (tmp_path, project / "whole"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), ours, expected)


@pytest.mark.one_version
def test_a_run_as_the_base_goes_by_its_weights_and_not_its_settings(train, unbroken, tmp_path):
    base = shutil.copytree(unbroken, tmp_path / "base")
    train(tmp_path / "run", train__init_from=base, **LORA)
    expected, stored = gptjax.load(tmp_path / "run").logits(TOKENS), Workdir(base)
    config, record = stored.read_config(), stored.read_record()
    stored.write(replace(config, optimizer=replace(config.optimizer, warmup_steps=9)), None, record)
    np.testing.assert_array_equal(gptjax.load(tmp_path / "run").logits(TOKENS), expected)

    params, notes = stored.read_params(), stored.checkpoints.notes(20)
    params["head"] = params["head"].at[3, 5].add(1e-3)
    shutil.rmtree(base / "checkpoints/20")
    stored.checkpoints.save(20, {"params": params}, notes, keep=9, keep_best=False)
    stored.checkpoints.wait()
    with pytest.raises(gptjax.Error, match="base has another fingerprint"):
        gptjax.load(tmp_path / "run")


@pytest.mark.slow
def test_the_run_and_its_base_may_lie_on_a_bucket(project, train, bucket):
    gptjax.load(project / "base").export(f"{bucket}/base")
    train(f"{bucket}/run", train__init_from=f"{bucket}/base", train__stop_after=3, **LORA)
    gptjax.train(None, f"{bucket}/run")
    found, expected = (gptjax.load(run).logits(TOKENS) for run in (f"{bucket}/run", project / "whole"))
    np.testing.assert_array_equal(found, expected)
