import json
from pathlib import Path

import pytest
from support import torchrun, watch


@pytest.mark.slow
def test_trees_and_metrics_sync_to_the_single_process_result_over_nccl():
    # Hypothesis makes its folder on each rank, which is a race.
    own_folder = 'HYPOTHESIS_STORAGE_DIRECTORY=hypothesis-$RANK exec python "$0"'
    command = [*torchrun(3, "--no-python"), "sh", "-c", own_folder, Path(__file__).with_name("on_ranks.py")]
    watch(*command, options=["--virtual-gpus", "3"]).assert_clean()
    for rank in range(3):
        faults = json.loads(Path(f"faults-{rank}.json").read_text())
        assert len(faults) > 60
        assert not any(faults.values()), "\n".join(f"{name}: {fault}" for name, fault in faults.items() if fault)
