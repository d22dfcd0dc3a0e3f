import json
from pathlib import Path

from support import torchrun, watch


def test_trees_and_metrics_sync_to_the_single_process_result_over_nccl():
    watch(*torchrun(3), Path(__file__).with_name("on_ranks.py"), options=["--virtual-gpus", "3"]).assert_clean()
    for rank in range(3):
        faults = json.loads(Path(f"faults-{rank}.json").read_text())
        assert len(faults) > 60
        assert not any(faults.values()), "\n".join(f"{name}: {fault}" for name, fault in faults.items() if fault)
