import csv
import errno
import json
import re
import shutil

import numpy as np
import pytest
from scipy import stats
from written_runs import CODE, Page, write_run

import gptjax
from gptjax.data.tokenizers.kinds import WordTokenizer
from gptjax.main import main
from gptjax.research.report import drawing, plots
from gptjax.research.report.comparison import compare
from gptjax.research.report.tables import summarize
from gptjax.research.results import find_runs, shown

RATE, WIDTH = "optimizer.learning_rate", "model.d_model"
HOSTILE = '=1+1</td><script>alert("$\\x$")</script>\x1b[2J'


def seeds(folder, losses, settings=(), first=0, **options):
    for seed, loss in enumerate(losses, first):
        write_run(folder, loss, {"seed": seed, **dict(settings)}, **options)


def groups(folder, baseline=None):
    return summarize(compare(find_runs(folder), baseline))


def warnings(folder):
    return " ".join(compare(find_runs(folder)).warnings)


def test_means_errors_and_paired_intervals_agree_with_scipy(tmp_path, capsys):
    old, new = [2.0, 2.31, 2.13, 2.6], [2.28, 2.07, 2.55, 1.5]
    seeds(tmp_path, old, {RATE: 1e-3})
    seeds(tmp_path, new, {RATE: 1e-2}, first=1)  # Seeds 1 to 3 are in both.
    assert main(["report", f"--workdir={tmp_path}", f"--baseline={RATE}=1e-3", "--json"]) == 0
    base, other = map(json.loads, capsys.readouterr().out.splitlines())
    assert (base["overrides"], base["runs"], base["difference"]) == ({RATE: 1e-3}, 4, None)
    assert (other["parameters"], other["flops"], other["pairs"]) == (500, 3000 * 100 * 16 * 128, 3)
    assert [other["val_loss_mean"], other["val_loss_sem"]] == pytest.approx([np.mean(new), stats.sem(new)])
    interval = stats.ttest_rel(new[:3], old[1:]).confidence_interval()
    assert [other[f"difference{end}"] for end in ("", "_low", "_high")] == pytest.approx([-0.14 / 3, *interval])
    row = list(csv.DictReader((tmp_path / "report.csv").open()))[1]
    assert (float(row[RATE]), float(row["difference"])) == (1e-2, other["difference"])


def test_a_baseline_that_fits_several_groups_compares_like_with_like(tmp_path):
    for width, gain in ((64, 0.1), (128, 0.3)):
        seeds(tmp_path, [width / 32], {WIDTH: width, "model.qk_norm": False})
        seeds(tmp_path, [width / 32 - gain], {WIDTH: width, "model.qk_norm": True})
    found = groups(tmp_path, {"model.qk_norm": "False"})
    assert [group["overrides"] for group in found[:2]] == [{WIDTH: 64, "model.qk_norm": on} for on in (False, True)]
    assert [group["difference"] for group in found] == pytest.approx([None, -0.1, None, -0.3])
    assert found[1]["difference_low"] is None  # One pair has no interval.
    assert groups(tmp_path, {"model.qk_norm": False, WIDTH: "64"})[3]["difference"] == pytest.approx(1.7)
    for baseline, message in (({WIDTH: 96}, "d_model=64; "), ({"model.dmodel": 64}, "Did you mean model.d_model")):
        with pytest.raises(gptjax.Error, match=message):
            groups(tmp_path, baseline)


def test_only_finished_runs_count_towards_the_mean(tmp_path):
    seeds(tmp_path, [2.0, 3.0])
    write_run(tmp_path, 1.0, {"seed": 2}, steps=[1], diverged="The run diverged.")
    write_run(tmp_path, 4e7, {"seed": 3})
    with (write_run(tmp_path, 3.0, {"seed": 4}, steps=[1, 50]) / "metrics.jsonl").open("a") as log:
        log.write('{"step": 100, "val_lo')
    (group,) = groups(tmp_path)
    expected = {"runs": 5, "finished": 2, "diverged": 2, "unfinished": 1, "val_loss_mean": 2.5, "latest": 3.5}
    assert {key: group[key] for key in expected} == expected


def test_a_copy_of_a_run_is_not_more_evidence(tmp_path):
    shutil.copytree(write_run(tmp_path, 2.0), tmp_path / "backup")
    assert (groups(tmp_path)[0]["runs"], groups(tmp_path)[0]["val_loss_sem"]) == (1, None)
    assert "repeats the settings and seed" in warnings(tmp_path)


def test_different_tokenizers_compare_only_in_bits_per_byte(tmp_path):
    seeds(tmp_path, [2.0, 2.2], {"data.tokenizer": "char"})
    seeds(tmp_path, [3.0, 3.4], data={"fingerprint": "e" * 32, "tokenizer": "u", "validation": "w"})
    report = gptjax.report(tmp_path, {"data.tokenizer": "char"})
    assert report.groups[0]["difference"] == pytest.approx(0.55)
    assert "val_bpb" in str(report)
    assert "val_loss" not in str(report)
    assert ["bits per byte" in warning for warning in report.warnings] == [True]
    assert not re.search("(Validation|Training) loss", "".join(Page(tmp_path).drawn))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"code": {"source": "2" * 64, "modified": True}}, "mixed code.*cccccccccc, modified, source 22222222 .1 run"),
        ({"code": {"extensions": {"/a/idea.py": "3" * 64}}}, "mixed code.*idea.py 33333333"),
        ({"starts": [{"code": CODE}, {"code": CODE | {"source": "4" * 64}}]}, "mixed code.*11111111 .2 runs"),
        ({"data": {"validation": "other"}}, "different text"),
        (
            {"settings": {"train.final_eval_tokens": 9}, "data": {"validation": "w"}},
            "^[^.]*amounts[^.]*. Give them one train",
        ),
        ({"settings": {"train.sequence_length": 64}}, "different windows"),
        ({"data": {"packing": "whole"}}, "only some.*data.packing"),
        ({"settings": {"data.document_masks": True}, "data": {"fingerprint": "e"}}, "only some.*document_masks"),
        ({"code": {"commit": "d" * 40}}, "^$"),  # The same source under another commit.
    ],
)
def test_what_makes_a_comparison_doubtful_is_flagged(tmp_path, other, message):
    write_run(tmp_path, 2.0)
    write_run(tmp_path, 2.0, **other | {"settings": {"seed": 1, **other.get("settings", {})}})
    assert re.search(message, warnings(tmp_path))


def test_a_setting_is_shown_as_a_flag_would_give_it():
    assert [shown(value) for value in (None, ["null.txt", "b"], 1e-3)] == ["none", '["null.txt", "b"]', "0.001"]


def test_runs_on_changed_text_are_not_one_group(tmp_path):
    write_run(tmp_path, 2.0)
    write_run(tmp_path, 2.0, {"seed": 1}, data={"fingerprint": "e" * 32})
    assert [group["overrides"] for group in groups(tmp_path)] == [{"data": "e" * 8}, {"data": "f" * 8}]


def test_a_mixture_shows_no_source_that_it_did_not_read(tmp_path):
    write_run(tmp_path, 2.0, {"data.source": "a.txt"})
    write_run(tmp_path, 2.0, {"data.mixture": ("a.txt", "b.txt")}, data={"fingerprint": "e" * 32})
    assert {group["overrides"]["data.source"] for group in groups(tmp_path)} == {"a.txt", None}


def test_the_curves_hold_the_mean_and_its_band_against_tokens_flops_and_time(tmp_path):
    seeds(tmp_path, [2.0, 3.0])
    for axes, a_step in zip(plots.curves(compare(find_runs(tmp_path))).axes, (2048, 2048 * 3000, 1), strict=False):
        assert axes.lines[0].get_xydata().tolist() == [[50 * a_step, 3.0], [100 * a_step, 2.5]]
        assert set(axes.collections[0].get_paths()[0].vertices[:, 1].round(6)) == {2.0, 2.5, 3.0, 3.5}


def test_users_names_and_model_output_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr("gptjax.inference.samples.sample_run", lambda *_, **__: [("<i>", "</pre><iframe>")])
    for index, name in enumerate([HOSTILE, " @x", "-x"]):
        settings = {"train.init_from": name, "train.sample_tokens": 5}
        write_run(tmp_path, 2.0 - index / 10, settings, name=f"+{index}<video>")
    report = gptjax.report(tmp_path, {"train.init_from": HOSTILE})
    page, visible = Page(tmp_path), HOSTILE.replace("\x1b", "\\x1b")
    assert not page.tags & {"script", "iframe", "video", "i"}
    assert all(link.startswith("data:") for link in page.links)
    assert all(text in page.text for text in (visible, "+0<video>", "<i></pre><iframe>"))
    assert f"init_from={visible}" in page.drawn
    assert "\x1b" not in str(report)
    for name in ("report.csv", "runs.csv"):
        rows = list(csv.reader((tmp_path / name).open(newline=""), quoting=csv.QUOTE_NONNUMERIC))
        assert [row[0] for row in rows[1:]] == ["' @x", "'-x", f"'{visible}"]
        assert not [cell for row in rows for cell in row if isinstance(cell, str) and re.match(r"\s*[-=+@]", cell)]
    assert report.groups[0]["difference"] == pytest.approx(-0.1)


def test_one_real_run_with_its_samples(unbroken, tmp_path, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / "originals.json").unlink()
    config = json.loads((run / "config.json").read_text())
    config["train"].update(sample_tokens=30, sample_prompts=["the "])
    (run / "config.json").write_text(json.dumps(config))
    assert main(["report", f"--workdir={run}"]) == 0
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert f"{last['val_loss']:.4f}" in capsys.readouterr().out
    assert "the " + gptjax.load(run).generate("the ", 30, temperature=0.8, top_k=40, seed=0) in Page(run).text


@pytest.mark.parametrize(("name", "message"), [("missing", "no folder"), ("", "no runs")])
def test_a_folder_without_runs(tmp_path, capsys, name, message):
    assert main(["report", f"--workdir={tmp_path / name}"]) == 2
    assert message in capsys.readouterr().err


def test_a_sweep_inside_the_folder_is_named(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("")
    (tmp_path / "sweep").mkdir()
    write_run(tmp_path / "sweep", 2.0)
    with pytest.raises(gptjax.Error, match=f"such as {tmp_path}/sweep"):
        find_runs(tmp_path)
    write_run(tmp_path, 2.0)
    assert len(find_runs(tmp_path)) == 1
    assert f"left out: {tmp_path}/sweep." in capsys.readouterr().err


def test_a_run_that_lacks_a_later_key_counts_as_having_its_default(tmp_path):
    old = write_run(tmp_path, 2.0)
    stored = json.loads((old / "config.json").read_text())
    del stored["model"]["sliding_window"], stored["train"]["trainable"]
    (old / "config.json").write_text(json.dumps(stored))
    write_run(tmp_path, 3.0, {"seed": 1})
    write_run(tmp_path, 9.0, {"seed": 2, "model.sliding_window": 8})
    groups = gptjax.report(tmp_path, samples=0).groups
    assert {group["overrides"]["model.sliding_window"]: group["val_loss_mean"] for group in groups} == {
        None: 2.5,
        8: 9.0,
    }


def rewrite(run, change):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    (run / "metrics.jsonl").write_text("".join(json.dumps(line | change(line)) + "\n" for line in lines))


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("gptjax.research.report.page._image", lambda *_: "")


@pytest.mark.one_version
def test_a_lossy_tokenizers_stored_bits_a_byte_win_nothing(tmp_path):
    write_run(tmp_path, 3.0, {"data.tokenizer": "char"})
    write_run(tmp_path, 2.0, data={"fingerprint": "e", "tokenizer": "u"})
    words = WordTokenizer(["a"], unk=True, eos=False)
    data = {"fingerprint": "d", "tokenizer": words.fingerprint}
    lossy = write_run(tmp_path, 0.9, {"data.tokenizer": "mine"}, data=data)
    words.save(lossy / "tokenizer")
    report = gptjax.report(tmp_path, {"data.tokenizer": "char"})
    found = [(group["val_bpb_mean"], group["difference"]) for group in report.groups]
    assert found == [(1.0, -0.5), (1.5, None), (None, None)]
    assert f"not compared: {lossy.name}" in report.warnings[1] and "0.45" not in Page(tmp_path).text
    assert re.search('class="best"><td class="short">bpe', (tmp_path / "report.html").read_text())


@pytest.mark.one_version
def test_mixtures_compare_only_under_the_same_weights(tmp_path):
    def mixture(seed, weights, weighted=True):
        run = write_run(tmp_path, 2.0, {"seed": seed, "data.mixture": ("a", "b"), "data.weights": weights})
        rewrite(run, lambda line: {"val_loss_by_source": [1, 3]} if weighted and "val_loss" in line else {})
        return run

    mixture(0, (1, 3))
    mixture(1, (0.25, 0.75))
    assert not warnings(tmp_path)
    for weights, weighted in (((3, 1), True), ((1, 3), False)):
        other = mixture(2, weights, weighted)
        assert "weight their mixtures' validation differently" in warnings(tmp_path)
        shutil.rmtree(other)


@pytest.mark.one_version
@pytest.mark.parametrize(
    ("rates", "record", "raised"),
    [
        ((9, 5, 3, 1), {"raised": [{"step": 40, "from": 50, "to": 100}]}, "at step 40"),
        ((9, 1, 4, 1), {}, "at step 50"),  # As the first release stored it.
        ((9, 5, 3, 1), {}, None),  # Only resumed.
        ((1, 5, 9, 1), {}, None),  # During its warmup.
        ((9, 9, 9, 9), {}, None),
    ],
)
def test_a_run_whose_steps_were_raised_is_no_seed_of_an_ordinary_one(tmp_path, rates, record, raised):
    write_run(tmp_path, 2.0)
    steps, starts = (1, 50, 60, 100), [{"step": 0}, {"step": 50}]
    run = write_run(tmp_path, 3.0, {"seed": 1}, steps, starts=starts, **record)
    rewrite(run, lambda line: {"learning_rate": rates[steps.index(line["step"])]})
    found = {group["overrides"].get("raised"): group["val_loss_mean"] for group in groups(tmp_path)}
    assert found == ({None: 2.0, raised: 3.0} if raised else {None: 2.5})
    assert (f"raised {raised}, to 100" in warnings(tmp_path)) == bool(raised)


@pytest.mark.one_version
def test_lines_that_hold_no_metrics_are_left_out_with_one_note(tmp_path, capsys):
    run = write_run(tmp_path, 2.0)
    rewrite(run, lambda line: {"loss": None, "val_bpb": None, "tokens_per_second": 0})
    odd = [b"{}", b"[1]", b"7", b'{"step": 10', b"\xff\xfe{", b'{"step": "9"}', b'{"step": 100, "val_loss": "low"}']
    odd += [b'{"step": 100, "val_loss": NaN}', b'{"step": 1e400}', b"[" * 100_000]
    with (run / "metrics.jsonl").open("ab") as log:
        log.write(b"\n".join(odd))
    assert main(["report", f"--workdir={run}"]) == 0
    out, err = capsys.readouterr()
    assert "2.0000" in out and re.findall("Warning: line (4) .* with (9) more", err) == [("4", "9")]


@pytest.mark.one_version
@pytest.mark.parametrize("record", [{"data": None}, {"starts": [1]}, {"parameters": "many"}, {"raised": [3]}])
def test_a_record_that_is_not_ours_gets_one_message(tmp_path, record):
    path = write_run(tmp_path, 2.0) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | record))
    with pytest.raises(gptjax.Error, match="not as gptjax wrote it"):
        gptjax.report(tmp_path)


@pytest.mark.one_version
def test_a_read_only_folder_gives_the_table_and_a_note(tmp_path, capsys, monkeypatch, no_plots):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    write_run(tmp_path, 2.0)
    monkeypatch.setattr("gptjax.research.outputs.write_atomic", refuse)
    assert main(["report", f"--workdir={tmp_path}"]) == 0
    out, err = capsys.readouterr()
    assert "2.0000" in out and "Read-only" in err and err.count("\n") == 1


@pytest.mark.one_version
def test_it_replaces_its_own_files_and_no_others(tmp_path, capsys, no_plots):
    (folder := tmp_path / "betas=[0.9,*] ж").mkdir()
    write_run(folder, 2.0, {"train.init_from": "[a]*\udcff"}, name="a [1]?")
    theirs = [folder / "runs.csv", folder / "theirs.png"]
    for path in theirs:
        path.write_text("seed,loss")
    gptjax.report(folder)
    write_run(folder, 7.0)
    report = gptjax.report(folder)
    assert all("7.0" in (folder / name).read_text() for name in ("report.csv", "report.html"))
    assert "[a]*\\udcff" in str(report) and "runs.csv is not gptjax's own" in capsys.readouterr().err
    for format in ("png", "svg", "pdf") * 2:
        drawing.save(drawing.Figure, folder / f"ours.{format}")
    with pytest.raises(gptjax.Error, match="not gptjax's own"):
        report.plot(theirs[1])
    assert [path.read_text() for path in theirs] == ["seed,loss"] * 2
