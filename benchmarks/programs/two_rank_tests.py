"""One test, in both ways of running it on two ranks."""

import pytest
import torch
import torch.distributed as dist


def add():
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == 2


def join_and_add(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    add()
    dist.destroy_process_group()


@pytest.mark.parametrize("repeat", range(3))
def test_spawned(repeat, tmp_path):
    torch.multiprocessing.spawn(join_and_add, (tmp_path / "store",), 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("repeat", range(15))
def test_marked(repeat):
    add()
