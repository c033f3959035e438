"""The Hugging Face Hub's listings and rate limits."""

import hashlib
from types import SimpleNamespace

import pytest
from corpora import documents_in

from gptjax import Error
from gptjax.data.sources import remote
from gptjax.data.sources.remote_files import hub_files


def test_only_a_429_waits_for_the_end_of_the_hubs_window(web, monkeypatch):
    waits = []
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=waits.append))
    web.files["a.txt"], web.refusals = b"text", [502, 503, 429]
    assert documents_in(f"{web.url}/a.txt") == ["text"]
    assert waits == [remote.FIRST_WAIT_SECONDS, 2 * remote.FIRST_WAIT_SECONDS, 250]


def test_a_file_on_the_hub_is_stamped_with_its_hash(web):
    files = {f"my data/{name}.txt": name.encode() for name in ("50%", "a#b", "c?", "deep/é", "z")}
    web.files = {f"owner/set/{name}": content for name, content in files.items()}
    found = hub_files("hf://datasets/owner/set/my data")
    assert [(file.path, file.size, file.stamp) for file in found] == [
        (f"hf://datasets/owner/set/{name}", len(content), hashlib.sha1(content).hexdigest())
        for name, content in files.items()
    ]
    assert documents_in("hf://datasets/owner/set/my data") == [content.decode() for content in files.values()]


@pytest.mark.parametrize(("name", "cause"), [("owner/none", "404"), ("owner/no such", "Repo id must")])
def test_a_dataset_that_the_hub_lacks_is_a_mistake(web, name, cause):
    with pytest.raises(Error, match=f"^Cannot list hf://datasets/{name} .*{cause}.*hf auth login.*$") as caught:
        hub_files(f"hf://datasets/{name}")
    assert caught.type is Error
