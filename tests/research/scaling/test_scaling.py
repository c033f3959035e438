import itertools
import json

import numpy as np
import pytest
from written_runs import write_run

import gptjax
from gptjax.main import main
from gptjax.research.scaling.law import fit
from gptjax.research.scaling.points import read_points

LAW = {"E": 1.7, "A": 400.0, "B": 900.0, "alpha": 0.34, "beta": 0.3}
SIZES, LENGTHS = np.geomspace(1e6, 1e10, 9), np.geomspace(1e8, 1e12, 9)


def loss(N, D):
    return LAW["E"] + LAW["A"] / N ** LAW["alpha"] + LAW["B"] / D ** LAW["beta"]


def points(pairs, noise=0.0, law=loss):
    N, D = np.array(list(pairs)).T
    return np.c_[N, D, law(N, D) * np.exp(np.random.default_rng(0).normal(0, noise, len(N)))]


@pytest.fixture(scope="module")
def law():
    noisy = points(itertools.product(SIZES, LENGTHS), noise=0.005)
    noisy[[7, 40], 2] *= 1.5  # Two bad runs, which a squared loss would follow.
    return fit(noisy, 1e21, 60)


def test_it_recovers_a_known_law_from_noisy_points(law):
    assert [law.alpha, law.beta] == pytest.approx([LAW["alpha"], LAW["beta"]], abs=0.01)
    assert pytest.approx(LAW["E"], abs=0.03) == law.E
    for name, (low, high) in law.intervals.items():
        assert 0.7 * LAW[name] < low < LAW[name] < high < 1.3 * LAW[name]
    assert len(law.points) == 81


def test_the_best_size_is_the_one_that_a_search_finds(law):
    sizes = np.geomspace(1e7, 1e12, 20_000)
    losses = law.predict(sizes, 1e21 / 6 / sizes)
    assert [law.budget["parameters"], law.budget["loss"]] == pytest.approx([sizes[losses.argmin()], losses.min()], 1e-3)
    assert 6 * law.budget["parameters"] * law.budget["tokens"] == pytest.approx(1e21)
    low, high = law.budget["intervals"]["parameters"]
    assert low < sizes[loss(sizes, 1e21 / 6 / sizes).argmin()] < high


@pytest.mark.slow
def test_the_chinchilla_runs_give_the_published_refit(data_file, tmp_path, capsys):
    """Besiroglu et al., 2024, without the five highest losses."""
    path = data_file("chinchilla_runs.csv")
    flags = "--drop_highest=5", "--resamples=20", f"--plot={tmp_path / 'fit.svg'}", "--json"
    assert main(["fit", f"--runs={path}", *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [found["alpha"], found["beta"], found["E"]] == pytest.approx([0.3473, 0.3672, 1.817], abs=5e-4)
    assert [found["A"], found["B"]] == pytest.approx([477.6, 2142.6], rel=0.005)
    assert (found["points"], len(read_points(path, 0, False))) == (240, 245)


GRID = list(itertools.product(SIZES[::4], LENGTHS[::4]))


@pytest.mark.one_version
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (points(GRID[:5] * 3), "only 5 distinct"),
        (points(itertools.product([1e6, 1.01e6, 1e8], LENGTHS)), "too few model sizes"),
        (points(itertools.product(SIZES, [1e9])), "too few token counts"),
        (points(zip(SIZES, 20 * SIZES, strict=True)), "cannot be told apart"),
        (points(zip(SIZES, 1e20 / SIZES, strict=True)), "cannot be told apart"),
        (points(GRID, law=lambda N, D: 0 * N + 3), "all the same"),
        (points(GRID, law=lambda N, D: loss(1e16 / N, D)), "does not fall steadily with model size"),
    ],
)
def test_points_that_cannot_fix_the_law_get_a_message(given, message):
    with pytest.raises(gptjax.Error, match=message):
        fit(given, None, 20)


@pytest.mark.parametrize(
    "content",
    [
        b"loss,parameters,tokens\n2.5,1500000,3e9\n",
        b"x,Model Size,Training FLOP,loss\r\n\xe9,1.5e6,2.7E+16,2.5\r\n,,,\r\n",
        b'My runs\n\nTokens, Parameters, Loss\n3B, "1,500,000", 2.5',
        "\ufeffloss;parameters;tokens\n2,5;1.500.000;3.000e9\n".encode(),
        "loss\tmodel_size\tflops\n2,500\t1\u202f500\u202f000\t2,7e16\n".encode("utf-16"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "runs.csv").write_bytes(content)
    assert read_points(tmp_path / "runs.csv", 0, False).tolist() == [pytest.approx([1.5e6, 3e9, 2.5])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("loss,parameters\n2.5,100", "tokens or flops"),
        ("", "tokens or flops"),
        ("loss,parameters,tokens", "only 0 distinct"),
        ("loss,parameters,tokens,Loss\n1,2,3,4", "more than one column for loss"),
        ("loss,parameters,tokens\n2.5,1,000,5", "line 2 has more cells"),
        ("loss,parameters,tokens\n2,10,5\n3,20,6\n5,30,11", "line 4 is the total"),
        ('loss,parameters,tokens\n2.5,"1,500M",9', "line 2: parameters"),
        ("loss,parameters,tokens\n2.5,1e300,9", "up to 1e+40"),
        ("loss;parameters;tokens\n2,5;1.5;9", "line 2: parameters is '1.5'"),
        *((f"loss,parameters,tokens\n2,3,4\n{bad},3,4", "line 3: loss") for bad in ("", "nan", "inf", "-1", "0", "x")),
    ],
)
def test_no_line_is_dropped_or_guessed_at(tmp_path, capsys, content, message):
    (tmp_path / "runs.csv").write_text(content)
    assert main(["fit", f"--runs={tmp_path / 'runs.csv'}"]) == 2
    assert message in capsys.readouterr().err


def test_a_sweep_is_fitted_and_plotted(tmp_path, capsys):
    for (layers, size), steps in itertools.product(enumerate([10**7, 10**8, 10**9], 1), [10**5, 10**6, 10**7]):
        settings = {"model.num_layers": layers, "train.steps": steps}
        for rate, penalty in ((1e-3, 0), (1e-2, 0.5)):
            final = loss(size, steps * 16 * 128) + penalty
            options = {"steps": [1, steps], "parameters": size}
            write_run(tmp_path, final, settings | {"optimizer.learning_rate": rate}, **options)
    write_run(tmp_path, 3.0, steps=[1])
    assert len(read_points(tmp_path, 0, False)) == 18
    assert "--best_only" in capsys.readouterr().err
    assert main(["fit", f"--runs={tmp_path}", "--best_only", "--resamples=20", "--budget=1e20", "--json"]) == 0
    output = capsys.readouterr()
    assert {name: json.loads(output.out)[name] for name in LAW} == pytest.approx(LAW, rel=1e-3)
    assert "1 of 19 runs have no final loss" in output.err
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.one_version
def test_a_lossy_run_is_no_point_among_other_tokenizers_and_a_raised_one_is_named(tmp_path, capsys):
    write_run(tmp_path, 0.5, {"data.tokenizer": "word"}, data={"fingerprint": "e", "tokenizer": "u"})
    write_run(tmp_path, 3.0, raised=[{"step": 50, "from": 50, "to": 100}])
    assert read_points(tmp_path, 0, False).tolist() == [[500, 100 * 16 * 128, 1.5]]
    err = capsys.readouterr().err
    assert "not compared: run00" in err and "run01 is no ordinary run" in err


@pytest.mark.one_version
@pytest.mark.parametrize(
    ("flag", "message"),
    [(f"--resamples={10**12}", "100,000 or fewer"), ("--budget=1e308", "up to 1e+40"), ("--runs=/dev/zero", "16 MB")],
)
def test_absurd_input_is_refused_before_the_fit(tmp_path, capsys, flag, message):
    (tmp_path / "runs.csv").write_text("loss,parameters,tokens\n2,3,4")
    assert main(["fit", f"--runs={tmp_path / 'runs.csv'}", flag]) == 2
    assert message in capsys.readouterr().err
