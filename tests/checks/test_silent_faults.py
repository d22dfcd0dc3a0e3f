import textwrap

import pytest
from programs import Program, check, run_table

SETUP = """
torch.manual_seed(rank)
net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
def train(forward, optimizer, steps=6, batch=lambda step: torch.randn(3, 4), after=lambda step: None):
    for step in range(steps):
        optimizer.zero_grad()
        forward(batch(step)).square().mean().backward()  # <-
        optimizer.step()  # <-
        after(step)
def averaged(optimizer):
    def step(original=optimizer.step):
        for parameter in net.parameters():
            dist.all_reduce(parameter.grad.data)
        original()  # <-
    optimizer.step = step
    return optimizer
def sgd(rate=0.01):
    return torch.optim.SGD(net.parameters(), rate, momentum=0.5)
"""
LIGHTNING = """
import lightning as L
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
class Model(L.LightningModule):
    def __init__(self, sync):
        super().__init__()
        self.net, self.sync = nn.Linear(2, 1), sync
    def training_step(self, batch, index):
        return self.net(batch).square().mean()
    def validation_step(self, batch, index):
        self.log("loss", self.net(batch).square().mean(), sync_dist=self.sync)  # <-
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        plateau = {"lr_scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "loss"}
        return {"optimizer": optimizer, **(plateau if not self.trainer.callback_list else {})}
def fit(sync, *callbacks, **options):
    torch.manual_seed(0)
    trainer = L.Trainer(accelerator="cpu", devices=size, strategy="ddp", max_epochs=2, logger=False,
                        callbacks=list(callbacks), **options)
    trainer.callback_list = callbacks
    trainer.fit(Model(sync), *[torch.utils.data.DataLoader(torch.randn(8, 2))] * 2)  # <-
"""
TENSOR_PARALLEL = """
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
torch.manual_seed({})
net, own = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).cuda(), nn.Linear(1 + rank, 1).cuda()
parallelize_module(net, dist.init_device_mesh("cuda", (2,)), {{"0": ColwiseParallel(), "1": RowwiseParallel()}})
optimizer = torch.optim.SGD([*net.parameters(), *own.parameters()], 0.1, foreach=False)
for step in range(4):
    (net(torch.full((2, 4), 1.0 + step).cuda()).sum() + own.weight.sum()).backward()
    optimizer.step()  # <-
"""
DIVERGENCE, DUPLICATE, UNSYNCED = "replica-divergence", "duplicate-data", "unsynced-metric"


def ddp(body, *expected, **options):
    return Program(SETUP + textwrap.dedent(body), *expected, **options)


def lightning(body, *expected, gpus=False):
    prelude = LIGHTNING.replace('"cpu"', '"gpu"') if gpus else LIGHTNING
    return Program(prelude + body, *expected, backend=None, gpus=gpus)


PROGRAMS = {
    "bypassed": ddp(
        "model = DDP(net)\ntrain(model.module, sgd())",
        DIVERGENCE,
        "`0.weight` drift apart at optimizer step 1: forward",
    ),
    "unfrozen": ddp(
        """
        net[0].requires_grad_(False)
        train(DDP(net), sgd(), after=lambda step: net.requires_grad_() if step == 2 else None)
        """,
        DIVERGENCE,
        "at optimizer step 4: it was unfrozen",
    ),
    "in-place": ddp(
        "train(DDP(net), sgd(), after=lambda step: net[1].bias.data.add_(rank))",
        DIVERGENCE,
        "changed in place",
        ranks=3,
    ),
    "in-place-late": ddp(
        "train(DDP(net), sgd(), 200, after=lambda step: net[1].bias.data.add_(rank * (step == 140)))",
        DIVERGENCE,
        "changed in place",
    ),
    "never-synced": ddp(
        """
        model = DDP(net)
        def forward(batch):
            with model.no_sync():
                return model(batch)  # <-
        train(forward, sgd())
        """,
        DIVERGENCE,
        "under `no_sync()`",
    ),
    "local-sgd-with-rare-averaging": ddp(
        """
        model = DDP(net)
        def forward(batch):
            with model.no_sync():
                return model(batch)
        def average(step):
            for value in net.state_dict().values() if step == 29 else ():
                dist.all_reduce(total := value.clone())
                value.copy_(total / size)
        train(forward, sgd(), 45, after=average)
        """
    ),
    "learning-rates": ddp("train(DDP(net), sgd(0.01 * (1 + rank)))", DIVERGENCE, "0.01 on rank 0, 0.02 on rank 1"),
    "optimizer-state-on-one-rank": ddp(
        """
        optimizer = sgd()
        train(DDP(net), optimizer, after=lambda step: optimizer.state.clear() if rank else None)
        """,
        DIVERGENCE,
        "optimizer's state",
    ),
    "wrapper-thrown-away": ddp("DDP(net)\nimport gc\ngc.collect()\ntrain(net, sgd())", DIVERGENCE, "bypassed"),
    "wrapper-dropped-before-training-alone": ddp("train(DDP(net), sgd())\nimport gc\ngc.collect()\ntrain(net, sgd())"),
    "loaded-on-one-rank": ddp(
        "model = DDP(net)\nif rank == 0:\n    net[0].reset_parameters()\ntrain(model, sgd())", DIVERGENCE, "loaded"
    ),
    "one-rank-skips-a-step": ddp(
        """
        optimizer, turns = sgd(), iter(range(99))
        optimizer.step = lambda step=optimizer.step: (next(turns), rank) == (2, 1) or step()  # <-
        train(DDP(net), optimizer)
        """,
        DIVERGENCE,
        "rank 1 skipped a step",
    ),
    "only-rank-0-steps": ddp(
        "optimizer = sgd()\nif rank:\n    optimizer.step = list\ntrain(DDP(net), optimizer)",
        DIVERGENCE,
        "only rank 0 steps",
    ),
    "rank-0-steps-and-broadcasts": ddp(
        """
        optimizer = sgd()
        if rank:
            optimizer.step = list
        train(DDP(net), optimizer, after=lambda step: [dist.broadcast(each.data, 0) for each in net.parameters()])
        """
    ),
    "updated-by-hand-with-an-extra-forward-on-one-rank": ddp(
        """
        model, optimizer = DDP(net), sgd()
        optimizer.step = lambda: [each.data.sub_(each.grad, alpha=0.01) for each in net.parameters()]
        train(model, optimizer, after=lambda step: rank or step != 1 or model(torch.ones(4)))
        """
    ),
    "without-ddp-from-different-starts": ddp("train(net, averaged(sgd()))", DIVERGENCE, "`net.0.weight`", ranks=3),
    "without-ddp-from-one-start": ddp(
        "[dist.broadcast(each.data, 0) for each in net.parameters()]\ntrain(net, averaged(sgd()))"
    ),
    "sharded-by-hand": ddp(
        """
        shard = nn.Parameter(torch.randn(4))
        optimizer = torch.optim.SGD([shard], 0.1)
        for step in range(4):
            dist.all_reduce(whole := torch.randn(4 * size))
            shard.grad = whole.chunk(size)[rank]
            optimizer.step()
        """
    ),
    "a-head-for-each-rank": ddp(
        """
        model, head = DDP(net), nn.Linear(1, 1)
        train(lambda batch: head(model(batch)), torch.optim.SGD([*model.parameters(), *head.parameters()], 0.01))
        """,
        says="`head.weight` is trained outside DDP",
    ),
    "sequence-parallel": ddp(
        """
        def split(module, inputs):
            dist.all_to_all_single(mine := torch.empty(size, 4), inputs[0][rank::size].contiguous())
            return mine
        net.register_forward_pre_hook(split)
        model = DDP(net)
        torch.manual_seed(0)
        train(model, sgd(), batch=lambda step: torch.randn(size * size, 4))
        """
    ),
    "same-batches-on-a-mesh": ddp(
        """
        from torch.distributed.fsdp import fully_shard
        torch.manual_seed(0)
        train(fully_shard(net, mesh=dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))), sgd())
        """,
        DUPLICATE,
        "ranks 0-1 train on the same batches, and so do ranks 2-3",
        ranks=4,
    ),
    "same-batches-under-the-first-fsdp": ddp(
        """
        from torch.distributed.fsdp import FullyShardedDataParallel
        torch.manual_seed(0)
        net = FullyShardedDataParallel(net, device_id=torch.device("cpu"))
        train(net, sgd())
        """,
        DUPLICATE,
    ),
    "sharded-and-tensor-parallel": ddp(
        """
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(net, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        torch.manual_seed(rank // 2)
        train(fully_shard(net, mesh=mesh["data"]), sgd())
        """,
        ranks=4,
    ),
    "same-batches": ddp("model = DDP(net)\ntorch.manual_seed(0)\ntrain(model, sgd())", DUPLICATE, "ranks 0-2", ranks=3),
    "same-batches-on-two-of-three": ddp(
        "model = DDP(net)\ntorch.manual_seed(rank % 2)\ntrain(model, sgd())", DUPLICATE, "ranks 0, 2", ranks=3
    ),
    "same-batches-when-sharded": ddp(
        """
        from torch.distributed.fsdp import fully_shard
        torch.manual_seed(0)
        train(fully_shard(net), sgd())
        """,
        DUPLICATE,
    ),
    "plateau": ddp(
        """
        optimizer = sgd()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        train(DDP(net), optimizer, after=lambda step: plateau.step([step, 9 - step][rank]))  # <-
        """,
        UNSYNCED,
        "0 on rank 0, 9 on rank 1",
    ),
    "early-stopping": lightning("fit(False, EarlyStopping('loss'))", UNSYNCED, "`loss` drives early stopping"),
    "early-stopping-and-checkpoint": lightning(
        "fit(False, EarlyStopping('loss'), ModelCheckpoint(monitor='loss'))", UNSYNCED, "and the choice of checkpoint"
    ),
    "lightning-plateau": lightning("fit(False)", UNSYNCED, "`loss` drives the learning-rate schedule"),
    "lightning-without-sampler": lightning("fit(True, use_distributed_sampler=False)", DUPLICATE),
    "lightning-synced": lightning("fit(True, EarlyStopping('loss'), ModelCheckpoint(monitor='loss'))"),
    "lightning-unsynced-on-gpus": lightning("fit(False, EarlyStopping('loss'))", UNSYNCED, gpus=True),
    "lightning-synced-on-gpus": lightning("fit(True, EarlyStopping('loss'))", gpus=True),
    "keeping-every-checkpoint": lightning("fit(False, ModelCheckpoint(monitor='loss', save_top_k=-1))"),
    "same-inputs-and-sharded-targets": ddp(
        """
        model, targets = DDP(net), torch.arange(12.0)
        torch.manual_seed(0)
        for target in torch.utils.data.DataLoader(targets, sampler=torch.utils.data.DistributedSampler(targets)):
            (model(torch.randn(4)) - target).square().backward()
        """
    ),
    "constant-inputs": ddp("train(DDP(net), sgd(), batch=lambda step: torch.ones(3, 4))"),
    "join": ddp("model = DDP(net)\nwith model.join():\n    train(model, sgd(), 3 + 3 * rank)\ntrain(model, sgd())"),
    "accumulating-under-no-sync": ddp(
        """
        model = DDP(net)
        def accumulate(step):
            with model.no_sync():
                model(torch.randn(3, 4)).sum().backward()
            return torch.randn(3, 4)
        train(model, sgd(), batch=accumulate)
        """
    ),
    "always-under-no-sync": ddp("model = DDP(net)\nwith model.no_sync():\n    train(model, sgd())", DIVERGENCE),
    "bypassed-beside-an-unrelated-all-reduce": ddp(
        "model = DDP(net)\ntrain(net, sgd(), after=lambda step: dist.all_reduce(torch.ones(4, 4)))", DIVERGENCE
    ),
    "bypassed-for-a-single-step": ddp("model = DDP(net)\ntrain(net, sgd(), 1)", DIVERGENCE, "bypassed"),
    "bypassed-and-then-one-checkpoint-is-loaded": ddp(
        """
        model = DDP(net)
        train(net, sgd())
        rank or torch.save(net.state_dict(), "best.pt")
        dist.barrier()
        net.load_state_dict(torch.load("best.pt"))
        """,
        DIVERGENCE,
    ),
    "hook-that-reduces-nothing": ddp(
        """
        def keep(state, bucket):
            future = torch.futures.Future()
            future.set_result(bucket.buffer())
            return future
        model = DDP(net)
        model.register_comm_hook(None, keep)
        train(model, sgd())
        """,
        DIVERGENCE,
        "gradient differs",
    ),
    "apart-after-join": ddp(
        "model = DDP(net)\nwith model.join():\n    train(model, optimizer := sgd(), 3 + rank)\n"
        "optimizer.state.clear()\ntrain(net, optimizer)",
        DIVERGENCE,
        "bypassed",
    ),
    "apart-after-the-last-sample-in-a-model-that-is-freed": ddp(
        """
        def main():
            model = DDP(nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            train(model, optimizer, 30, after=lambda step: step == 27 and optimizer.param_groups[0].update(lr=rank))
        main()
        """,
        DIVERGENCE,
        "still agreed after step 25",
    ),
    "changed-on-one-rank-after-training": ddp(
        "model = DDP(net)\ntrain(model, sgd(), 30)\nrank or [each.data.zero_() for each in net.parameters()]"
    ),
    "averaged-once-at-the-end-of-a-function": ddp(
        """
        def main():
            model = DDP(nn.Linear(4, 1))
            train(model.module, torch.optim.SGD(model.parameters(), 0.01))
            [dist.all_reduce(each.data) for each in model.parameters()]
        main()
        """,
    ),
    "noise-that-each-step-takes-back": ddp(
        """
        model, optimizer = DDP(net), sgd()
        for step in range(4):
            clean = net[0].weight.data.clone()
            net[0].weight.data.add_(torch.randn(4, 4))
            optimizer.step(lambda: (model(torch.randn(4)).backward(), net[0].weight.data.copy_(clean)))
        """
    ),
    "same-inputs-and-own-targets": ddp(
        """
        model, shared = DDP(net), torch.Generator().manual_seed(0)
        for points in torch.utils.data.DataLoader(torch.rand(12, 4, generator=shared), 3):
            (model(points) - torch.randn(3, 1)).square().mean().backward()
        """
    ),
    "same-batches-with-dropout": ddp(
        """
        model = DDP(nn.Sequential(nn.Dropout(), net))
        for batch in torch.utils.data.DataLoader(torch.arange(64.0).view(16, 4), 4):
            model(batch).mean().backward()  # <-
        """,
        DUPLICATE,
    ),
    "own-texts-and-a-shared-tensor": ddp(
        """
        net.register_forward_pre_hook(lambda module, inputs: inputs[0])
        model = DDP(net)
        for step in range(4):
            model(torch.ones(4) * step, [f"sentence {step} of rank {rank}"]).backward()
        """
    ),
    "plateau-of-each-ranks-own-head": ddp(
        """
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD(nn.Linear(1, 1).parameters()))
        train(DDP(net), sgd(), after=lambda step: plateau.step(rank))
        """
    ),
    "local-sgd-by-hand": ddp(
        """
        def average(step):
            if step % 4 == 3:
                flat = nn.utils.parameters_to_vector(net.parameters()).detach()
                dist.all_reduce(flat)
                nn.utils.vector_to_parameters(flat / size, net.parameters())
        model = DDP(net)
        train(model.module, sgd(), 11, after=average)
        """
    ),
    "torchs-local-sgd": ddp(
        """
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
        from torch.distributed.optim import PostLocalSGDOptimizer
        model = DDP(net)
        model.register_comm_hook(local.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2), local.post_localSGD_hook)
        train(model, PostLocalSGDOptimizer(sgd(), PeriodicModelAverager(50, 2)))
        """
    ),
    "gradients-averaged-by-hand": ddp(
        """
        model, optimizer = DDP(net), sgd()
        optimizer.register_step_pre_hook(lambda *_: [dist.all_reduce(each.grad) for each in net.parameters()] and None)
        train(model.module, optimizer)
        """
    ),
    "sharded-optimizer": ddp(
        """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        train(DDP(net), ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam))
        """
    ),
    "parameters-that-ddp-ignores": ddp(
        "DDP._set_params_and_buffers_to_ignore_for_model(net, ['1.weight'])\ntrain(DDP(net), sgd())"
    ),
    "stages-with-their-own-groups": ddp(
        """
        model = DDP(net, process_group=[dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2])
        torch.manual_seed(rank % 2)
        train(model, sgd())
        """,
        ranks=4,
    ),
    "tensor-parallel": ddp(
        """
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        parallelize_module(net, dist.init_device_mesh("cpu", (size,)), {"0": ColwiseParallel(), "1": RowwiseParallel()})
        torch.manual_seed(0)
        train(net, sgd())
        """
    ),
    "independent-models": ddp(
        """
        optimizer = sgd()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        train(net, optimizer, after=lambda step: plateau.step(rank))
        """
    ),
    "local-sgd-after-a-long-warm-up": ddp(
        """
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
        model, averager = DDP(net), PeriodicModelAverager(period=8, warmup_steps=100)
        model.register_comm_hook(local.PostLocalSGDState(None, dist.new_subgroups(1)[0], 100), local.post_localSGD_hook)
        train(model, sgd(), 301, after=lambda step: averager.average_parameters(net.parameters()))
        """
    ),
    "same-batches-after-a-warm-up-forward": ddp(
        """
        model = DDP(net)
        model(torch.randn(3, 4)).sum().backward()
        torch.manual_seed(0)
        train(model, sgd(), 40)
        """,
        DUPLICATE,
    ),
    "beside-tensor-parallel-layers": Program(
        TENSOR_PARALLEL.format("rank"), DIVERGENCE, "`net.2.weight` drift apart before", backend="nccl", gpus=True
    ),
    "tensor-parallel-from-one-seed": Program(TENSOR_PARALLEL.format(0), backend="nccl", gpus=True),
    "compiled": ddp("train(torch.compile(DDP(net), backend='aot_eager'), sgd())"),
    "compiled-inside": ddp("train(DDP(torch.compile(net, backend='aot_eager', fullgraph=True)), sgd())"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_table(PROGRAMS, tmp_path_factory.mktemp("programs"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_silent_fault_is_named_and_a_deliberate_difference_is_not(outcomes, name):
    check(PROGRAMS[name], *outcomes[name])
