"""Faults of samplers and optimizers, and correct programs that look like them."""

import textwrap

import pytest
from programs import Program, check, run_table

SETUP = """
import itertools, random
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, random_split
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
features, labels = torch.randn(32, 4), torch.randint(9, (32,))
rows, net = TensorDataset(features, labels), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9))
torch.manual_seed(rank), random.seed(rank)
def shared(data, workers=0, **options):
    return DataLoader(data, 4, sampler=DistributedSampler(data, **options), num_workers=workers,
                      persistent_workers=bool(workers))
def learn(batch):
    nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
def epochs(loader, count=3, before=lambda epoch: None):
    for epoch in range(count):
        before(epoch)
        for batch in loader:  # <-
            learn(batch)
class Files:
    def __init__(self, numbers, noise=0):
        self.paths, self.noise = [f"{number}.png" for number in numbers], noise
    def __len__(self):
        return len(self.paths)
    def __getitem__(self, at):
        number = int(self.paths[at][:-4])
        return features[number] + self.noise * torch.randn(4), labels[number]
def steps(*optimizers, count=8, each=lambda step: None):
    for step in range(count):
        model.zero_grad()
        learn((torch.randn(4, 4), labels[:4]))
        each(step)
        for period, optimizer in enumerate(optimizers):
            if step % (1 + 5 * period) == 5 * period:
                optimizer.step()  # <-
def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)
"""
REPEATED, INCONSISTENT, STALE, UNUSED = (
    "repeated-shuffle",
    "inconsistent-dataset",
    "stale-optimizer",
    "unused-parameter",
)


def program(body, *expected, **options):
    return Program(SETUP + textwrap.dedent(body), *expected, **options)


def ddp(body, *expected):
    return program("model = DDP(net)\n" + textwrap.dedent(body), *expected)


PROGRAMS = {
    "augmented-with-persistent-workers": ddp("epochs(shared(Files(range(32), 0.1), 1), 2)", REPEATED, "set_epoch"),
    "same-epoch-each-time": ddp("epochs(loader := shared(rows), 7, lambda _: loader.sampler.set_epoch(3))", REPEATED),
    "new-sampler-in-an-endless-stream": ddp(
        """
        stream = (batch for _ in itertools.count() for batch in shared(rows))  # <-
        [learn(next(stream)) for _ in range(10)]
        """,
        REPEATED,
    ),
    "two-loaders-together": ddp(
        """
        first, second = shared(rows), shared(Files(range(24)))
        for epoch in range(2):
            for one, other in zip(first, second):  # <-
                learn([torch.cat(each) for each in zip(one, other)])
        """,
        REPEATED,
    ),
    "not-shuffled": ddp("epochs(shared(rows, shuffle=False))"),
    "new-seed-for-each-epoch": ddp("[epochs(shared(rows, seed=epoch), 1) for epoch in range(3)]"),
    "warms-up-on-the-first-epoch": ddp(
        "epochs(loader := shared(rows), 2)\nepochs(loader, 2, loader.sampler.set_epoch)"
    ),
    "data-set-shuffles-itself": ddp(
        "files = Files(range(32))\nepochs(shared(files), 3, lambda epoch: random.Random(epoch).shuffle(files.paths))"
    ),
    "validates-a-batch-in-each-step": ddp(
        """
        loader, held_out = shared(rows), shared(Files(range(32)))
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            for batch, other in zip(loader, held_out):
                with torch.no_grad():
                    net(other[0])
                learn(batch)
        """
    ),
    "validates-within-its-only-epoch": ddp(
        """
        for step, batch in enumerate(DataLoader(rows, 1, sampler=DistributedSampler(rows))):
            learn(batch)
            if step % 4 == 3:
                [net(other[0]) for other in shared(rows)]
        """
    ),
    "validates-between-steps-without-a-loader": ddp(
        """
        held_out = shared(rows)
        for epoch in range(3):
            [learn((torch.randn(4, 4), labels[:4])) for _ in range(3)]
            [net(batch[0]) for batch in held_out]
        """
    ),
    "one-epoch-for-each-of-several-models": program(
        "for _ in range(3):\n    model = DDP(nn.Linear(4, 9))\n    epochs(shared(rows), 1)"
    ),
    "unseeded-split": ddp(
        "train, _ = random_split(rows, [24, 8])  # <-\nfor batch in shared(train):\n    learn(batch)",
        INCONSISTENT,
        "another subset",
    ),
    "files-in-another-order": ddp("epochs(shared(Files(random.sample(range(32), 32))), 1)", INCONSISTENT, "`paths`"),
    "rows-in-another-order": ddp("epochs(shared(TensorDataset(*rows[torch.randperm(32)])), 1)", INCONSISTENT),
    "sampler-seeded-by-rank": ddp("epochs(shared(rows, seed=rank), 1)", INCONSISTENT, "another seed"),
    "each-rank-makes-up-its-data": ddp("epochs(shared(TensorDataset(torch.randn(32, 4), labels)), 1)"),
    "each-rank-draws-partners": ddp(
        "files = Files(range(32))\nfiles.partners = random.sample(files.paths, 32)\nepochs(shared(files), 1)"
    ),
    "each-rank-has-its-own-subset": ddp("epochs(shared(Subset(rows, range(rank, 32, 2)), num_replicas=1, rank=0), 1)"),
    "one-rank-has-a-further-loader": ddp(
        """
        if rank == 0:
            list(shared(Subset(rows, range(16))))
        epochs(shared(Subset(rows, range(16, 32))), 1)
        """
    ),
    "built-before-sharding": program(
        "from torch.distributed.fsdp import fully_shard\noptimizer = sgd(net.cuda().parameters())\n"
        "model, labels = fully_shard(net), labels.cuda()\nsteps(optimizer)",
        STALE,
        "after sharding",
        backend="nccl",
        gpus=True,
    ),
    "head-replaced": program(
        "optimizer = sgd(net.parameters())\nnet[1] = nn.Linear(4, 12)\nmodel = DDP(net)\nsteps(optimizer)",
        STALE,
        "such as `1.weight`, `1.bias`",
    ),
    "old-head-stays-and-the-new-one-is-added": program(
        """
        optimizer = sgd(net.parameters())
        net[1] = nn.Linear(4, 9)
        optimizer.add_param_group({"params": net[1].parameters()})
        model = DDP(net)
        steps(optimizer)
        """
    ),
    "idle-module-and-a-seldom-optimizer": ddp(
        "probe = nn.Linear(4, 9)\nsteps(sgd([*net[0].parameters(), *probe.parameters()]), sgd(net[1].parameters()))"
    ),
    "master-weights-with-an-idle-one": ddp(
        """
        masters = [nn.Parameter(each.detach().double()) for each in [*net.parameters(), net[0].weight]]
        def copy(step):
            for master, each in zip(masters, net.parameters()):
                master.grad = each.grad.double()
                each.data.copy_(master)
        steps(sgd(masters), each=copy)
        """
    ),
    "unused-behind-a-frozen-layer": program(
        """
        net[0].requires_grad_(False)
        net[1].gate = nn.Linear(1, 1, bias=False)  # <-
        model = DDP(net)
        steps()
        """,
        UNUSED,
        "`1.gate.weight` got no gradient",
    ),
    "unused-and-so-nothing-is-averaged": program(
        """
        net[1].gate = nn.Linear(1, 1, bias=False)  # <-
        model = DDP(net)
        optimizer = sgd(net.parameters())
        try:
            for _ in range(2):
                model(torch.full((4,), rank + 1.0)).sum().backward(), optimizer.step()
        finally:
            dist.destroy_process_group()
        """,
        UNUSED,
    ),
    "used-under-two-reentrant-checkpoints": program(
        """
        class Twice(nn.Linear):
            def forward(self, x):
                for _ in range(2):
                    x = checkpoint(super().forward, x, use_reentrant=True)
                return x
        model = DDP(nn.Sequential(net[0], Twice(4, 4, bias=False)))
        model(torch.ones(4)).sum().backward()  # <-
        """,
        UNUSED,
        "`1.weight` got a gradient twice",
    ),
    "wrapper-hides-an-attribute": ddp("model.in_features  # <-", "rank-crash", "use `model.module`"),
    "replicas-return-unequal-shapes": program(
        """
        class Trimming(nn.Module):
            def forward(self, x):
                return x[:, : int(x.max())]
        nn.DataParallel(Trimming())(torch.arange(4.0).view(2, 2).cuda())  # <-
        """,
        "rank-crash",
        "must return one shape",
        gpus=True,
        one_process=True,
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_table(PROGRAMS, tmp_path_factory.mktemp("programs"))


@pytest.mark.smoke
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fault_is_named_and_a_look_alike_is_not(outcomes, name):
    check(PROGRAMS[name], *outcomes[name])
