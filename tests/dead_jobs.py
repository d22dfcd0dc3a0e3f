"""Jobs that die unwatched, and leave torch's own logs and dumps."""

import os
import subprocess
from pathlib import Path

from support import devcheck, script, torchrun

JOINING = """
rank = int(os.environ["RANK"])
if is_nccl := {backend!r} == "nccl":
    torch.cuda.set_device(rank)
ones = lambda count=4: torch.ones(count, device="cuda" if is_nccl else "cpu")
dist.init_process_group({backend!r})
dist.all_reduce(first := ones()), first.sum().item()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
"""


def die(body, backend="gloo", ranks=3, **variables):
    Path("dumps").mkdir()
    script(JOINING.format(backend=backend) + body)
    variables = {**os.environ, "TORCH_FR_DUMP_TEMP_FILE": "dumps/rank_", **variables}
    with open("job.log", "w") as log:
        assert subprocess.run(
            [*torchrun(ranks), "train.py"], stdout=log, stderr=log, env=variables, timeout=100
        ).returncode


def triage(*paths, **options):
    done = devcheck("triage", "--json", "result.json", *paths, **options)
    assert done.status == 0, done.stderr
    return done


def verdict(*paths, **options):
    return [(each["code"], each["blamed"]) for each in triage(*paths, **options).findings]
