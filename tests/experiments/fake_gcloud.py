"""Stands in for `gcloud compute tpus`: a slice is a folder, and each of its two workers a folder inside.

`script.json` in FAKE_CLOUD lists the mishaps still to come. One such as "scp is down" lasts for good, and "ssh goes
down" does from when the trainers run.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

cloud = Path(os.environ["FAKE_CLOUD"])
tpu, script = cloud / "slice", json.loads((cloud / "script.json").read_text())
workers = [tpu / "0", tpu / "1"]
_, _, _, group, verb, *rest = sys.argv
flags = dict(word.partition("=")[::2] for word in rest if word.startswith("--"))
with (cloud / "calls").open("a") as calls:
    print(json.dumps([verb, *rest]), file=calls)


def happens(mishap):
    if due := script[:1] == [mishap]:
        (cloud / "script.json").write_text(json.dumps(script[1:]))
    return due


training = all((worker / "gptjax/pid").exists() for worker in workers)
assert "--zone" in flags
if f"{verb} is down" in script or (training and f"{verb} goes down" in script):
    sys.exit("Connection timed out")
if (group, verb) == ("queued-resources", "create"):
    assert {"--node-id", "--accelerator-type", "--runtime-version"} <= flags.keys()
    for worker in workers:
        worker.mkdir(parents=True)
    (tpu / "state").write_text("WAITING_FOR_RESOURCES")
elif (group, verb) == ("queued-resources", "list"):
    entries = [{"name": "projects/p/locations/z/queuedResources/other-run1", "state": {"state": "SUSPENDED"}}]
    if training and happens("preempt"):
        for worker in workers:
            os.killpg(os.getpgid(int((worker / "gptjax/pid").read_text())), signal.SIGKILL)
        (tpu / "state").write_text("SUSPENDED")
    elif training and not script:
        (cloud / "go").touch()
    if tpu.exists():
        state = (tpu / "state").read_text()
        entries.append({"name": "projects/p/locations/z/queuedResources/run1", "state": {"state": state}})
        (tpu / "state").write_text(state.replace("WAITING_FOR_RESOURCES", "ACTIVE"))
    print(json.dumps(entries))
elif (group, verb) == ("queued-resources", "delete"):
    assert rest[0] == "run1"
    assert "--force" in flags
    shutil.rmtree(tpu)
else:
    assert (group, flags["--worker"], (tpu / "state").read_text()) == ("tpu-vm", "all", "ACTIVE")
    if training and happens("drop"):
        sys.exit("Connection closed by remote host")
    for worker in workers:
        if verb == "scp":
            shutil.copy(rest[0], worker)
        else:
            subprocess.run(["bash", "-c", flags["--command"]], cwd=worker, check=True)
