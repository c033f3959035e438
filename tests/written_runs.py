"""Work directories with chosen results, written without training, and a reader of their report."""

import base64
import html.parser
import json
from xml.etree import ElementTree

import gptjax
from gptjax.config import Config, as_dict, build, resolve
from gptjax.system.files import write_json

CODE = {"commit": "c" * 40, "modified": False, "source": "1" * 64, "extensions": {}}


def write_run(folder, loss, settings=(), steps=(1, 50, 100), code=(), data=(), name=None, **record):
    """A work directory as a run of 100 steps of 16 x 128 tokens leaves it, with a line of metrics at `steps`."""
    config = gptjax.default_config()
    config.update_from_flattened_dict({"train.steps": 100, "train.sample_tokens": 0, **dict(settings)})
    path = folder / (name or f"run{len(list(folder.iterdir())):02}")
    write_json(path / "config.json", as_dict(resolve(build(Config, config))), 1)
    data = {"fingerprint": "f" * 32, "tokenizer": "t", "validation": "v", "vocab_size": 100, **dict(data)}
    starts = [{"code": CODE | dict(code)}]
    write_json(
        path / "run.json", {"parameters": 500, "flops_per_token": 3000, "data": data, "starts": starts, **record}, 1
    )
    lines = [{"step": step, "loss": 4.6, "tokens_per_second": 2048} for step in steps]
    lines[1:] = [
        line | {"val_loss": loss + 1 - line["step"] / config.train.steps, "val_bpb": loss / 2} for line in lines[1:]
    ]
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


class Page(html.parser.HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.text, self.drawn = set(), [], "", []
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "img":
            self.drawn += ElementTree.fromstring(base64.b64decode(self.links[-1].partition(",")[2])).itertext()

    def handle_data(self, text):
        self.text += text
