"""Programs that hang, mismatch or crash, and healthy ones that look as if they did."""

import textwrap

from programs import Program

MISSING, MISMATCH = "missing-collective", "collective-mismatch"
LIGHTNING = """
import pytorch_lightning as pl
import torchmetrics
class Base(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1)
        self.mean = torchmetrics.MeanMetric()
    def training_step(self, batch, index):
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
def fit(model, batches=2):
    trainer = pl.Trainer(accelerator="cpu", devices=size, strategy="ddp", max_epochs=2, logger=False,
                         use_distributed_sampler=False)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(batches, 2)))  # <-
    return trainer
"""


def lightning(body, *expected):
    prelude = LIGHTNING.replace("  # <-", "") if "# <-" in body else LIGHTNING
    return Program(prelude + textwrap.dedent(body), *expected, backend=None)


PROGRAMS = {
    "peer-finishes": Program(
        "if rank == 0:\n    dist.all_reduce(torch.ones(2))  # <-", MISSING, "rank 1 never does", blamed=[1]
    ),
    "peer-destroys-group": Program(
        """
        if rank == 1:
            dist.barrier()  # <-
        dist.destroy_process_group()
        """,
        MISSING,
    ),
    "peer-goes-on": Program(
        """
        if rank == 2:
            dist.broadcast(torch.ones(2), 2)  # <-
        dist.all_reduce(torch.ones(2))
        """,
        MISSING,
        "rank 2 calls `broadcast()`",
        ranks=4,
        blamed=[2],
    ),
    "extra-barrier-shows-much-later": Program(
        """
        if rank == 0:
            dist.barrier()  # <-
        for _ in range(6000):
            dist.barrier()
        dist.all_reduce(torch.ones(1))
        """,
        MISSING,
        "paired up",
    ),
    "barrier-in-both-arms-is-not-blamed": Program(
        """
        if rank == 0:
            dist.barrier()
        else:
            dist.barrier()
        dist.all_reduce(torch.ones(2 + rank))  # <-
        """,
        MISMATCH,
        "shape (3,)",
    ),
    "helper-called-by-one-rank": Program(
        """
        def total(value):
            dist.all_reduce(value)  # <-
        if rank == 0:
            total(torch.ones(3))
        total(torch.ones(1))
        """,
        MISSING,
    ),
    "checkpoint-saved-by-one-rank": Program(
        """
        from torch.distributed import checkpoint
        if rank == 0:
            checkpoint.save({"step": 1}, checkpoint_id="saved")  # <-
        """,
        MISSING,
        "rank 0 calls `save()`",
    ),
    "object-lists-of-two-lengths": Program(
        "dist.broadcast_object_list([None] * (2 - rank))  # <-", MISMATCH, "a list of the same length"
    ),
    "early-return": Program(
        """
        def evaluate():
            if rank != 0:
                return
            dist.all_gather_object([None] * size, 1)  # <-
        evaluate()
        dist.barrier()
        """,
        MISSING,
        "`all_gather_object()`",
    ),
    "operations-in-opposite-arms": Program(
        """
        if rank == 0:
            dist.all_reduce(torch.ones(2))  # <-
        else:
            dist.broadcast(torch.ones(2), 0)
        """,
        MISMATCH,
        "`broadcast()`",
    ),
    "dtypes-of-one-size": Program(
        "dist.all_reduce(torch.ones(2, dtype=[torch.int32, torch.float32][rank]))  # <-", MISMATCH, "raises no error"
    ),
    "reductions": Program(
        "dist.all_reduce(torch.ones(2), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])  # <-", MISMATCH, "MAX"
    ),
    "roots": Program("dist.broadcast(torch.ones(2), rank)  # <-", MISMATCH, "root 1", blamed=[]),
    "one-size-of-three": Program("dist.all_reduce(torch.ones(2 + (rank == 1)))  # <-", MISMATCH, ranks=3, blamed=[1]),
    "transposed": Program("dist.all_reduce(torch.ones([(2, 3), (3, 2)][rank]))  # <-", MISMATCH, "(3, 2)"),
    "all-to-all-splits": Program(
        "dist.all_to_all_single(torch.ones(4), torch.ones(4), [2, 2], [[1, 3], [2, 2]][rank])  # <-",
        MISMATCH,
        "3 elements for rank 1",
    ),
    "message-dtype": Program(
        "dist.send(torch.ones(2), 1) if rank == 0 else dist.recv(torch.ones(2).int(), 0)  # <-", MISMATCH, "int32"
    ),
    "async-waited-later": Program(
        """
        if rank == 0:
            work = dist.all_reduce(torch.ones(2), async_op=True)  # <-
            work.get_future().wait()
        dist.barrier()
        """,
        MISSING,
    ),
    "functional-collective": Program(
        """
        import torch.distributed._functional_collectives as functional
        if rank == 0:
            functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).sum().item()  # <-
        dist.barrier()
        """,
        MISSING,
    ),
    "ddp-extra-step": Program(
        """
        model = DDP(nn.Linear(2, 1))
        for _ in range(3 + rank):
            model(torch.randn(2)).sum().backward()  # <-
        dist.barrier()
        """,
        MISSING,
        "DDP's gradient all-reduce in backward",
    ),
    "ddp-skipped-backward": Program(
        """
        model = DDP(nn.Linear(1, 1))
        for step in range(3):
            loss = model(torch.ones(1))
            if (rank, step) == (1, 2):
                continue
            loss.backward()  # <-
        """,
        MISSING,
        "on every rank or on none",
    ),
    "evaluation-on-one-rank-between-epochs": Program(
        """
        model = DDP(nn.Linear(1, 1))
        for epoch in range(2):
            for batch in torch.utils.data.DataLoader(torch.randn(3, 1) + rank):
                model(batch).backward()
            if rank == 0:
                dist.broadcast(torch.ones(5), 0)  # <-
        """,
        MISSING,
        "guard only what uses its result",
    ),
    "extra-batch-before-a-conditional-collective": Program(
        """
        model = DDP(nn.Linear(1, 1))
        for epoch in range(2):
            for batch in torch.utils.data.DataLoader(torch.randn(3 + rank, 1) + rank):
                model(batch).backward()  # <-
            if size > 1:
                dist.broadcast(torch.ones(5), 0)
        """,
        MISSING,
        "the same number of steps",
    ),
    "batch-skipped-in-a-model-with-buffers": Program(
        """
        model = DDP(nn.BatchNorm1d(2))
        for batch in [torch.randn(3, 2) + rank for _ in range(4 - rank)]:
            model(batch).sum().backward()  # <-
        dist.barrier()
        """,
        MISSING,
        "the same number of steps",
    ),
    "async-that-nobody-answers": Program(
        "if rank == 0:\n    dist.all_reduce(torch.ones(1), async_op=True)  # <-\nos._exit(0)", MISSING, blamed=[1]
    ),
    "own-connection-error": Program(
        "if rank == 1:\n    raise RuntimeError('Connection reset by peer')  # <-\ndist.barrier()",
        "rank-crash",
        blamed=[1],
    ),
    "own-connection-breaks": Program(
        """
        import socket, struct
        if rank == 1:
            server = socket.create_server(("127.0.0.1", 0))
            client, (served, _) = socket.create_connection(server.getsockname()), server.accept()
            served.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)), served.close()
            client.recv(1)  # <-
        dist.barrier()
        """,
        "rank-crash",
        "ConnectionResetError",
        blamed=[1],
    ),
    "own-words-about-devices": Program(
        "assert rank, 'Expected all tensors to be on the same device'  # <-\ndist.barrier()", "rank-crash"
    ),
    "ddp-unused-parameter": Program(
        """
        net = nn.Linear(1, 1)
        net.spare = nn.Linear(1, 1)  # <-
        model = DDP(net)
        for step in range(2):
            model(torch.ones(1)).backward()
        """,
        "unused-parameter",
        "find_unused_parameters=True",
    ),
    "ddp-hook-extra-step": Program(
        """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        model = DDP(nn.Linear(2, 1))
        model.register_comm_hook(None, allreduce_hook)
        for _ in range(3 + rank):
            model(torch.randn(2)).sum().backward()  # <-
        dist.barrier()
        """,
        MISSING,
        "DDP's gradient all-reduce in backward",
    ),
    "ddp-built-on-one-rank": Program(
        "if rank == 0:\n    DDP(nn.Linear(2, 1))  # <-\ndist.barrier()", MISSING, "DDP's constructor"
    ),
    "both-receive-first": Program("dist.recv(torch.ones(1), 1 - rank)  # <-", "deadlock", "`recv()`"),
    "ring-sends-first": Program("dist.send(torch.ones(1), (rank + 1) % size)  # <-", "deadlock", "ranks 0-2", ranks=3),
    "tags-differ": Program(
        "dist.send(torch.ones(1), 1, tag=1) if rank == 0 else dist.recv(torch.ones(1), 0, tag=2)  # <-", "deadlock"
    ),
    "all-receive-from-anyone": Program("dist.recv(torch.ones(1))  # <-", "deadlock", ranks=3),
    "groups-in-opposite-order": Program(
        """
        groups = [dist.new_group(), dist.new_group()]
        for group in groups[:: 1 - 2 * rank]:
            dist.all_reduce(torch.ones(1), group=group)  # <-
        """,
        "deadlock",
        "different groups",
    ),
    "groups-in-opposite-order-under-debug-detail": Program(
        """
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        groups = [dist.new_group(), dist.new_group()]
        for group in groups[:: 1 - 2 * rank]:
            dist.all_reduce(torch.ones(1), group=group)  # <-
        """,
        "deadlock",
        hangs=True,
    ),
    "subgroup-skipped": Program(
        """
        pair = dist.new_group([0, 1])
        if rank == 0:
            dist.all_reduce(torch.ones(1), group=pair)  # <-
        dist.barrier()
        """,
        MISSING,
        "group of ranks 0-1",
        ranks=3,
    ),
    "new-group-members-differ": Program(
        "dist.new_group([0, 1] if rank == 0 else [1, 2])  # <-\ndist.barrier()", MISMATCH, "ranks=[0, 1]", ranks=3
    ),
    "new-group-on-one-rank": Program(
        "if rank == 0:\n    dist.new_group([0, 1])  # <-\ndist.barrier()", MISSING, "`new_group()`"
    ),
    "raises": Program(
        "if rank == 1:\n    {}['key']  # <-\ndist.barrier()", "rank-crash", "rank 1 raised KeyError", blamed=[1]
    ),
    "all-raise": Program("1 / 0  # <-", "rank-crash", "ranks 0-2 raised ZeroDivisionError", ranks=3),
    "exits-early": Program("if rank == 1:\n    sys.exit(3)  # <-\ndist.barrier()", "rank-crash", "status 3"),
    "exits-from-handler": Program(
        """
        try:
            1 / rank  # <-
        except ZeroDivisionError:
            sys.exit(1)
        dist.barrier()
        """,
        "rank-crash",
        "ZeroDivisionError",
    ),
    "segfaults": Program(
        "import ctypes\nif rank == 1:\n    ctypes.string_at(0)  # <-\ndist.barrier()", "rank-crash", "SIGSEGV"
    ),
    "error-behind-finally": Program(
        """
        try:
            1 / (1 - rank)  # <-
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()
        """,
        "rank-crash",
        "never printed",
    ),
    "own-timeout-for-a-slow-rank": Program(
        """
        group = dist.new_group(timeout=timedelta(seconds=2))
        while rank == 1 and not os.path.exists("timed-out"):  # <-
            time.sleep(0.01)  # <-
        try:
            dist.barrier(group)
        finally:
            open("timed-out", "w")
        """,
        "collective-timeout",
        "rank 1 was over 2 s late for `barrier()`",
        blamed=[1],
    ),
    "timeout-for-a-stopped-rank": Program(
        """
        pids = [None] * size
        dist.all_gather_object(pids, os.getpid())
        group = dist.new_group(timeout=timedelta(seconds=5))
        dist.barrier(group)  # <-
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)  # <-
        try:
            dist.barrier(group)
        finally:
            os.kill(pids[1], signal.SIGKILL)
        """,
        "collective-timeout",
        "what has stopped this rank",
        blamed=[1],
    ),
    "timeout-behind-a-rank-that-only-waits-too": Program(
        """
        pairs = [dist.new_group(ranks, timeout=timedelta(seconds=3)) for ranks in ([0, 1], [1, 2])]
        dist.barrier()
        while rank == 2 and not os.path.exists("timed-out"):  # <-
            time.sleep(0.01)  # <-
        try:
            if rank > 0:
                dist.barrier(pairs[1])
            if rank < 2:
                dist.barrier(pairs[0])
        finally:
            open("timed-out", "w")
        """,
        "collective-timeout",
        "rank 2 was over 3 s late",
        ranks=3,
        blamed=[2],
    ),
    "connection-breaks-with-every-rank-alive": Program(
        """
        import socket, psutil
        if rank == 0:
            for each in psutil.Process().net_connections():
                if each.raddr:
                    socket.fromfd(each.fd, each.family, each.type).shutdown(socket.SHUT_RDWR)
        dist.all_reduce(torch.ones(1))  # <-
        """,
        "transport-failure",
        "no rank had ended before",
        blamed=[],
    ),
    "leaves-without-waiting": Program(
        """
        data = torch.ones(1 << 24)
        work = dist.isend(data, 0) if rank == 1 else None
        if rank == 1:
            os._exit(0)
        time.sleep(1)
        dist.recv(data, 1)  # <-
        """,
        MISSING,
        "rank 1 left while rank 0 was still in `recv()`",
        blamed=[1],
    ),
    "metrics-in-another-order": Program(
        """
        from torchmetrics import SumMetric
        metrics = {"loss": SumMetric(), "error": SumMetric()}
        for name in sorted(metrics, reverse=bool(rank)):
            metrics[name].update(1.0)
            metrics[name].compute()  # <-
        """,
        MISMATCH,
        "`metrics['error']`",
    ),
    "metrics-of-two-lines-in-another-order": Program(
        """
        from torchmetrics import SumMetric
        loss = SumMetric()
        error = SumMetric()
        for metric in [loss, error][:: 1 - 2 * rank]:
            metric.update(1.0)
            metric.compute()  # <-
        """,
        MISMATCH,
        "the same order",
    ),
    "one-metric-under-other-names": Program(
        """
        from torchmetrics import SumMetric
        if rank == 0:
            held = {"best": SumMetric()}
        else:
            held = {"latest": SumMetric()}
        alias = {f"of rank {rank}": SumMetric()}
        for metric in [*held.values(), *alias.values()]:
            metric.update(1.0)
            metric.compute()
        """
    ),
    "key-logged-on-one-rank": lightning(
        """
        class Model(Base):
            def on_train_epoch_end(self):
                if self.global_rank == 0:
                    self.log("norm", 1.0, sync_dist=True)  # <-
        fit(Model())
        """,
        MISSING,
        "logged value `norm`",
    ),
    "metric-logged-on-one-rank": lightning(
        """
        class Model(Base):
            def on_train_batch_end(self, *_):
                self.mean.update(1.0)
                if self.trainer.is_global_zero:
                    self.log("mean", self.mean, on_step=False, on_epoch=True)  # <-
        fit(Model())
        """,
        MISSING,
        "`mean`",
    ),
    "early-stopping-on-a-key-of-one-rank": lightning(
        """
        class Model(Base):
            def on_train_epoch_end(self):
                if self.trainer.is_global_zero:
                    self.log("loss", 1.0, rank_zero_only=True)
            def configure_callbacks(self):
                return pl.callbacks.EarlyStopping("loss", strict=False, check_on_train_epoch_end=True)
        fit(Model())
        """,
        MISSING,
        "and rank 1 never does",
    ),
    "lightning-uneven-batches": lightning("fit(Base(), 2 + rank)", MISSING, "rank 1 runs another training step"),
    "legal-shapes": Program(
        """
        dist.broadcast(torch.ones((2, 2) if rank else 4), 0)
        takes, gives = [([1, 2], [1, 3]), ([3, 4], [2, 4])][rank]
        dist.all_to_all_single(torch.ones(sum(takes)), torch.ones(sum(gives)), takes, gives)
        dist.gather(torch.ones(2), [torch.ones(2)] * size if rank == 0 else None)
        dist.scatter(torch.ones(2), [torch.ones(2)] * size if rank == 0 else None)
        dist.all_gather_object([None] * size, "x" * 100 * rank)
        dist.all_reduce(torch.eye(3)[rank].to_sparse())
        dist.monitored_barrier()
        """
    ),
    "issued-is-not-blocked": Program(
        """
        groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * rank]
        first = dist.all_reduce(torch.ones(1), group=groups[0], async_op=True)
        sent = dist.isend(torch.ones(1), 1 - rank)
        time.sleep(1)
        dist.all_reduce(torch.ones(1), group=groups[1])
        dist.recv(torch.ones(1), 1 - rank)
        first.wait(), sent.wait()
        """
    ),
    "server-receives-from-anyone": Program(
        """
        if rank == 0:
            sources = [dist.recv(torch.ones(1)) for _ in range(size - 1)]
            [dist.send(torch.ones(1), source) for source in sources]
        else:
            time.sleep(0.6 * rank)
            dist.send(torch.ones(1), 0)
            dist.recv(torch.ones(1), 0)
        """,
        ranks=3,
    ),
    "refused-call-is-caught": Program(
        """
        if rank == 0:
            try:
                dist.all_gather([torch.ones(2)], torch.ones(2))
            except (RuntimeError, ValueError):
                pass
        dist.all_reduce(torch.ones(3))
        """
    ),
    "collective-in-a-handler": Program(
        """
        try:
            1 / rank
            dist.all_reduce(torch.zeros(1))
        except ZeroDivisionError:
            dist.all_reduce(torch.ones(1))
        """
    ),
    "timeout-is-caught": Program(
        """
        groups = [dist.new_group(timeout=timedelta(seconds=3)) for _ in range(2)]
        try:
            dist.barrier(groups[rank])
        except RuntimeError:
            pass
        dist.barrier()
        """
    ),
    "thread-ends-the-wait": Program(
        """
        other = dist.new_group()
        if rank == 0:
            helper = threading.Timer(1, dist.barrier, [other])
            helper.start()
            dist.barrier()
            helper.join()
        else:
            dist.barrier(other)
            dist.barrier()
        """
    ),
    "one-reduction-from-python-and-from-c++": Program(
        """
        from torch.distributed._functional_collectives import all_reduce
        if rank == 0:
            all_reduce(torch.ones(1), "max", dist.group.WORLD).sum()
        else:
            dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX)
        """
    ),
    "collectives-from-two-threads": Program(
        """
        def reduce_often(group, count):
            for more in range(200):  # each call is new to the agent, which must number them apart
                dist.all_reduce(torch.ones(count + more), group=group)
        sys.setswitchinterval(1e-6)
        helper = threading.Thread(target=reduce_often, args=(dist.new_group(), 3))
        helper.start()
        reduce_often(None, 5)
        helper.join()
        """
    ),
    "groups-of-one-rank": Program("dist.barrier(dist.new_group([rank]))\ndist.barrier()"),
    "all-exit-with-zero": Program("dist.barrier()\nsys.exit(0)"),
}
