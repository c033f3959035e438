import html
import sys
import types

from etils import epath
from runs import charted

from gptjax.config import Config, TrainConfig
from gptjax.run.charts import Charts
from gptjax.run.tracking import tracker
from gptjax.storage.run.workdir import Workdir

TEXT = "# no heading\n```\n<b>no tag</b> *é*"
LINE = {
    "step": 3,
    "val_loss/wiki": 2.5,
    "skipped": True,
    "layers": {"grad_norm": [1.0, 0.5], "attention_logit_max": [None, 4.0]},
    "samples": [{"prompt": "A:", "text": TEXT}],
}
NUMBERS = {"val_loss/wiki": 2.5, "skipped": 1, "layers/grad_norm/0": 1.0, "layers/grad_norm/1": 0.5}
NUMBERS |= {"layers/attention_logit_max/1": 4.0}


def test_tensorboard_gets_nested_figures_and_literal_text(tmp_path):
    charts = Charts(epath.Path(tmp_path), 0)
    charts.add(LINE)
    charts.close(60)
    points = charted(tmp_path)[3]
    sample = points.pop("samples/0")
    assert {tag: point.simple_value for tag, point in points.items()} == NUMBERS
    assert sample.metadata.plugin_data.plugin_name == "text"
    assert sample.tensor.string_val == [f"````\nA:{TEXT}\n````".encode()]


def test_the_tracker_gets_them_too(tmp_path, monkeypatch):
    lines = []
    run = types.SimpleNamespace(log=lambda line, **_: lines.append(line), finish=lambda exit_code: None)
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: run, Settings=dict, Html=str))
    with tracker(Config(train=TrainConfig(wandb_project="p")), Workdir(tmp_path)) as log:
        log(LINE)
    assert html.escape(f"A:{TEXT}") in lines[0].pop("samples/0")
    assert lines == [NUMBERS]
