"""`devcheck compare`. Each run starts torch twice, so a script here shows several things at once."""

import os
import subprocess
import textwrap
from pathlib import Path

import pytest
from support import devcheck, script, torchrun

from devcheck.checks import explanations

SETUP = """\
import random
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset
torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
ranks = dist.get_world_size()
torch.manual_seed(rank)
"""


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path_factory, monkeypatch):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("this system allows no user namespaces")
    monkeypatch.setenv("TMPDIR", str(folder := tmp_path_factory.mktemp("temporary")))
    yield
    assert not list(folder.iterdir())


def compare(body, *options, launcher=None, setup=SETUP):
    script(setup + textwrap.dedent(body))
    command = [*(launcher or torchrun()), "train.py"]
    return devcheck("compare", "--virtual-gpus", 2, "--json", "result.json", *options, "--", *command)


def test_a_right_job_is_equal_whatever_it_draws_and_nothing_that_it_writes_is_kept():
    Path("last.pt").write_text("a week of training")
    done = compare(
        """
        assert open("last.pt").read() == "a week of training" and os.environ["WANDB_MODE"] == "disabled"
        class Noisy(IterableDataset):
            def __iter__(self):
                while True:
                    yield torch.randn(8) + random.random(), torch.randn(1)
        model = DDP(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).cuda())
        first, *others = model.parameters()
        optimizers = [torch.optim.AdamW([first], 1e-3 * ranks), torch.optim.SGD(others, 0.01, momentum=0.9)]
        scaler = torch.amp.GradScaler()
        for at, (x, y) in enumerate(DataLoader(Noisy(), 4, num_workers=1)):
            x = x.cuda()
            scaler.scale(nn.functional.mse_loss(model(x + torch.randn_like(x)), y.cuda()) / 2).backward()
            if at % 2:
                [scaler.unscale_(each) for each in optimizers]
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                [scaler.step(each) for each in optimizers]
                scaler.update(), model.zero_grad()
                if rank == 0:
                    torch.save(model.state_dict(), "last.pt"), os.makedirs("outputs", exist_ok=True)
        """,
        "--steps",
        5,
    )
    done.assert_clean()
    assert "compared 5 steps, and no evaluation was reached" in done.stderr
    assert "dropout was off" in done.stderr and "learning rate is 2 times that of one process" in done.stderr
    assert Path("last.pt").read_text() == "a week of training"
    assert sorted(os.listdir()) == [".devcheck", "last.pt", "result.json", "train.py"]


def test_the_manuals_example_differs_by_a_factor_which_the_page_plots():
    failing = explanations.explanation("result-differs").split("```")[1].removeprefix("python")
    done = compare("model = DDP(nn.Linear(4, 4).cuda())" + failing.replace("backward()", "backward()  # <-"))
    done.assert_blames("result-differs")
    assert (done.status, done.findings[0]["quantity"]) == (1, "gradient")
    assert done.findings[0]["summary"] == "at step 1, the gradients are 1/2 of those of one process"
    assert devcheck("report", "--format", "html").stdout.count("<polyline") >= 4


@pytest.mark.slow
def test_samples_that_cannot_be_handed_over_are_neither_equal_nor_different():
    done = compare("""
        model = DDP(nn.Linear(4, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            model(torch.tensor(list(os.urandom(32))).view(8, 4).float().cuda()).mean().backward()
            optimizer.step(), optimizer.zero_grad()
    """)
    assert (done.status, done.codes) == (2, []), done.stderr
    assert "not given the same samples at step 1; load them with a DataLoader" in done.stderr


@pytest.mark.slow
def test_fsdp2_is_compared_with_a_plain_baseline_and_a_metric_over_padding_differs():
    done = compare(
        """
        from torch.distributed.fsdp import fully_shard
        from torchmetrics import MeanMetric
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).cuda()
        if "--plain" not in sys.argv:
            fully_shard(model)
        optimizer, data = torch.optim.Adam(model.parameters()), torch.arange(44.0).view(11, 4).sin()
        for x in DataLoader(data, 2, sampler=DistributedSampler(data)):
            model(x.cuda()).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        metric = MeanMetric().cuda()
        with torch.no_grad():
            for x in DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False)):
                metric.update(model(x.cuda()))
        print(metric.compute())  # <-
        """,
        "--baseline",
        " ".join([*torchrun(1), "train.py --plain --api-key hunter2hunter2"]),
    )
    done.assert_blames("result-differs")
    assert done.findings[0]["quantity"] == "metric" and "repeats 1 sample" in done.findings[0]["notes"][0]
    assert "hunter2" not in Path("result.json").read_text()


@pytest.mark.slow
def test_data_parallel_with_a_schedule_that_is_stepped_for_each_gpu():
    done = compare(
        """
        model = nn.DataParallel(nn.Linear(4, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for x in torch.utils.data.DataLoader(torch.randn(64, 4), 8, shuffle=True):
            model(x.cuda()).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()  # <-
            [schedule.step() for _ in range(torch.cuda.device_count())]
        """,
        launcher=["python"],
        setup="",
    )
    done.assert_blames("result-differs")
    assert done.findings[0]["quantity"] == "learning-rate" and "2 times too fast" in done.findings[0]["notes"][0]


@pytest.mark.slow
def test_under_tensor_parallelism_only_the_gradient_that_is_summed_twice_differs():
    done = compare("""
        from torch.distributed.tensor import init_device_mesh, parallel
        torch.manual_seed(0)
        model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).cuda()
        plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, init_device_mesh("cuda", (ranks,)), plan)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for x in DataLoader(torch.randn(16, 8), 4, shuffle=True):
            model(x.cuda()).square().mean().backward()
            dist.all_reduce(model[0].weight.grad)
            optimizer.step(), optimizer.zero_grad()
    """)
    assert done.findings[0]["summary"] == "at step 1, the gradients of `0.weight` are 2 times those of one process"


def test_bad_input_is_refused_before_anything_runs():
    assert "--baseline" in devcheck("compare", "--baseline", "python 'a", "--", "true").stderr
    assert devcheck("compare", "--", "no-such-program").status == 2
    assert not os.listdir()
