"""Hangs that only NCCL has, and healthy programs that stand still with work on their GPUs."""

import dataclasses
import functools

import pytest
from on_standin import HELPERS, IS_NCCL2, SIZES_ON_THE_HOST, nccl
from overlaps import CHANGES_EARLY, CHANGES_IN_TIME
from programs import Program, check, run_table

pytestmark = pytest.mark.standin

MISSING, MISMATCH = "missing-collective", "collective-mismatch"
BOUND = "'nccl', device_id=torch.device('cuda', rank)"
BLOCKING = "os.environ['TORCH_NCCL_BLOCKING_WAIT'] = '1'"
LARGE = 1 << 20
ON_THE_GPU = "torch.set_default_device(rank)"
hang = functools.partial(nccl, hangs=True)

# Rank 1 waits for a collective that rank 0 issues after a pause, while one of rank 0's own waits for rank 1.
CROSSED = """
if rank == 0:
    side, data = torch.cuda.Stream(), ones()
    {first}
    {pause}
    with torch.cuda.stream(side):
        dist.all_reduce(data, group=groups[1])
else:
    dist.all_reduce(ones(), group=groups[1])
    ones().cpu()
    dist.all_reduce(ones(), group=groups[0])
"""
SYNC, ASYNC = "dist.all_reduce(data, group=groups[0])", "work = dist.all_reduce(data, group=groups[0], async_op=True)"
PAIR = """
def exchange(*operations, size=4):
    for work in dist.batch_isend_irecv([dist.P2POp(each, ones(size), 1 - rank) for each in operations]):
        work.wait()
exchange(dist.isend, dist.irecv)
"""
WARM_PAIR = "for sender in (0, 1):\n    dist.send(ones(), 1 - rank) if rank == sender else dist.recv(ones(), sender)\n"
FSDP = """
from torch.distributed.fsdp import fully_shard
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
[fully_shard(each) for each in [*model, model]]
model(ones()).sum().backward()
"""
PIPELINE = (
    SIZES_ON_THE_HOST
    + """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
shapes = {name: torch.empty(1, 4, device="cuda", requires_grad=True) for name in ("input_args", "output_args")}
stage = PipelineStage(nn.Linear(4, 4).cuda(), rank, size, torch.device("cuda", rank), **shapes)
schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, target: (output - target).sum())
def step():
    schedule.step(ones((2, 4))) if rank == 0 else schedule.step(target=ones((2, 4)))  # <-
"""
)


def crossed(first, pause, *expected, **options):
    marked = first + "  # <-" * bool(expected)
    return nccl(CROSSED.format(first=marked, pause=pause), *expected, groups=2, hangs=bool(expected), **options)


def with_setting(setting, pause, *expected, first=SYNC):
    program = crossed(first, pause, *expected)
    return dataclasses.replace(program, body=f"{setting}\n{program.body}")


PROGRAMS = {
    # What a host may be doing while it stands still.
    "host-sleeps": crossed(SYNC, "time.sleep(1.5)"),
    "host-computes": crossed(SYNC, "ctypes.CDLL(None).usleep(10); torch.rand(3000, 3000).double().inverse()"),
    "host-waits-for-a-long-kernel": crossed(ASYNC, "kernel(1.5); data.cpu()"),
    "host-waits-for-another-stream": crossed(SYNC, "with torch.cuda.stream(side): kernel(1.5); data.cpu()"),
    "host-synchronises-another-stream": crossed(
        SYNC, "with torch.cuda.stream(side): kernel(1.5)\n    side.synchronize()"
    ),
    "host-synchronises-a-plain-stream": crossed(
        SYNC, "other = torch.Stream()\n    with other: kernel(1.5)\n    other.synchronize()"
    ),
    "host-waits-inside-a-plain-stream": crossed(SYNC, "with torch.Stream(): kernel(1.5); data.cpu()"),
    "host-waits-for-an-earlier-event": crossed(
        f"kernel(1.5); event = torch.cuda.current_stream().record_event(); {SYNC}", "event.synchronize()"
    ),
    "host-fills-its-queue-behind-a-long-kernel": crossed(
        ASYNC, "other = ones(); kernel(1.5); [other.add_(1) for _ in range(1500)]"
    ),
    "host-reads-an-item": crossed(SYNC, "data[0].item()", "deadlock"),
    "host-prints": crossed(ASYNC, "work.wait(); print(data)", "deadlock"),
    "host-saves": crossed(SYNC, "torch.save(data, 'saved.pt')", "deadlock"),
    "host-copies-to-the-gpu": crossed(SYNC, "torch.ones(1).cuda()", "deadlock"),
    "host-synchronises-the-gpu": crossed(ASYNC, "torch.cuda.synchronize()", "deadlock"),
    "host-fills-its-queue": crossed(SYNC, "[data.add_(1) for _ in range(1500)]", "deadlock"),
    "host-waits-for-a-later-event": crossed(
        SYNC, "torch.cuda.current_stream().record_event().synchronize()", "deadlock"
    ),
    "host-waits-on-a-stream-that-follows": crossed(
        SYNC, "side.wait_stream(torch.cuda.current_stream())\n    with torch.cuda.stream(side): data.cpu()", "deadlock"
    ),
    "host-waits-with-a-timeout": crossed(ASYNC, "work.wait(timedelta(minutes=20))", "deadlock"),
    "host-sleeps-in-its-synchronisation": crossed(SYNC, "os.putenv('STANDIN_SLEEPY', '1'); data.cpu()", "deadlock"),
    "host-waits-in-backward": crossed(
        SYNC,
        "x = ones().requires_grad_(); x.register_hook(lambda grad: grad.cpu().cuda()); x.sum().backward()",
        "deadlock",
    ),
    "peer-dies-with-its-part-still-queued": nccl(
        """
        if rank == 1:
            kernel(20)
        dist.all_reduce(ones())
        if rank == 1:
            os._exit(3)  # <-
        """,
        "rank-crash",
        hangs=True,
    ),
    # Order.
    "groups-in-opposite-order-on-one-stream": hang(
        "for group in groups[:: 1 - 2 * rank]:\n    dist.all_reduce(ones(), group=group)  # <-", "deadlock", groups=2
    ),
    "groups-in-opposite-order-on-their-own-streams": nccl(
        """
        works = [dist.all_reduce(ones(), group=group, async_op=True) for group in groups[:: 1 - 2 * rank]]
        [work.wait() for work in works]
        kernel(1)
        """,
        groups=2,
    ),
    "first-barrier-queued-behind-another-group": hang(
        """
        fresh = dist.new_group()
        if rank == 0:
            dist.all_reduce(ones())  # <-
        dist.barrier(fresh)
        """,
        MISSING,
    ),
    "nccl-against-gloo": hang(
        """
        host = dist.new_group(backend="gloo")
        steps = [lambda: dist.barrier(host), lambda: (dist.all_reduce(ones()), ones().cpu())]  # <-
        [step() for step in steps[:: 1 - 2 * rank]]
        """,
        "deadlock",
    ),
    "nccl-beside-gloo": nccl(
        """
        host = dist.new_group(backend="gloo")
        if rank == 1:
            dist.barrier(host)
        dist.all_reduce(ones())
        if rank == 0:
            time.sleep(1.5)
            dist.barrier(host)
        """
    ),
    "stuck-in-destroy": hang(
        "if rank == 0:\n    dist.all_reduce(ones())  # <-\ndist.destroy_process_group()", MISSING, blamed=[1]
    ),
    # Messages.
    "first-sends": hang("dist.send(ones(), 1 - rank)  # <-\ndist.recv(ones(), 1 - rank)", "deadlock"),
    "large-sends": hang(
        WARM_PAIR + f"dist.send(ones({LARGE}), 1 - rank)  # <-\ndist.recv(ones({LARGE}), 1 - rank)", "deadlock"
    ),
    "small-sends-are-buffered": nccl(
        WARM_PAIR + "kernel(1.5)\ndist.send(ones(), 1 - rank)\ndist.recv(ones(), 1 - rank)"
    ),
    "small-send-behind-a-long-kernel": nccl(
        WARM_PAIR + "if rank == 0:\n    kernel(1.5)\n    dist.send(ones(), 1)\n    ones().cpu()\n"
        "dist.barrier()\nif rank == 1:\n    dist.recv(ones(), 0)"
    ),
    "small-broadcast-behind-a-long-kernel": nccl(
        """
        if rank == 0:
            kernel(1.5)
            dist.broadcast(ones(), 0, groups[0])
            ones().cpu()
        dist.barrier()
        if rank == 1:
            dist.broadcast(ones(), 0, groups[0])
        """,
        groups=1,
    ),
    "large-broadcast-that-nobody-takes": hang(
        f"if rank == 0:\n    dist.broadcast(ones({LARGE}), 0, groups[0])  # <-\ndist.barrier()", MISSING, groups=1
    ),
    "batched-receives": hang(
        PAIR.replace("operations]):", "operations]):  # <-") + "exchange(dist.irecv)\nexchange(dist.isend)", "deadlock"
    ),
    "batched-large-sends": hang(
        PAIR.replace("operations]):", "operations]):  # <-") + f"exchange(dist.isend, size={LARGE})", "deadlock"
    ),
    "batches-behind-long-kernels": nccl(
        PAIR + f"for step in range(2):\n    kernel(1 + rank)\n    exchange(dist.isend, dist.irecv, size={LARGE})"
    ),
    "first-batch-waits-for-a-slow-bystander": nccl(
        """
        group = dist.new_group()
        if rank == 2:
            time.sleep(1.5)
        ring = [(dist.isend, (rank + 1) % size), (dist.irecv, (rank - 1) % size)]
        for work in dist.batch_isend_irecv([dist.P2POp(call, ones(), peer, group) for call, peer in ring]):
            work.wait()
        """,
        ranks=3,
    ),
    "first-batch-without-a-member": hang(
        f"""
        options = dist.ProcessGroupNCCL.Options()
        {"options.lazy_init = True" * IS_NCCL2}
        group = dist.new_group(pg_options=options)
        if rank < 2:
            dist.batch_isend_irecv([dist.P2POp([dist.isend, dist.irecv][rank], ones(), 1 - rank, group)])  # <-
        dist.barrier()
        """,
        MISSING,
        "connects all members",
        ranks=3,
    ),
    # Groups under `device_id=`.
    "new-group-by-its-members-only": hang(
        "if rank < 2:\n    dist.new_group([0, 1])  # <-\ndist.barrier()",
        MISSING,
        "members or not",
        joining=BOUND,
        ranks=3,
    ),
    "split-on-one-rank": hang(
        "if rank == 0:\n    dist.split_group(split_ranks=[[0, 1]])  # <-\ndist.barrier()", MISSING, joining=BOUND
    ),
    "slow-splits": nccl(
        """
        time.sleep(rank * 0.5)
        pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
        time.sleep(rank * 0.3)
        across = dist.split_group(split_ranks=[[0, 2], [1, 3]])
        dist.all_reduce(ones(), group=pairs[rank // 2])
        dist.all_reduce(ones(), group=across)
        """,
        joining=BOUND,
        ranks=4,
    ),
    "each-pair-splits-off-its-own-group": nccl(
        "dist.all_reduce(ones(), group=dist.new_group([rank & 2, rank | 1]))", joining=BOUND, ranks=4
    ),
    "skipped-on-a-split-group": hang(
        """
        pair = dist.split_group(split_ranks=[[0, 1]])
        dist.barrier(pair)
        if rank == 1:
            dist.all_reduce(ones(), group=pair)  # <-
        dist.barrier()
        """,
        MISSING,
        joining=BOUND,
    ),
    # Frameworks.
    "fsdp-extra-forward": hang(
        FSDP + "if rank == 1:\n    model(ones()).cpu()  # <-\ndist.barrier(groups[0])", MISSING, groups=1
    ),
    "fsdp-with-a-slow-rank": nccl(FSDP + "kernel(1.5 * rank)\nmodel(ones()).sum().backward()"),
    "ddp-extra-step-on-a-side-stream": hang(
        """
        with torch.cuda.stream(torch.cuda.Stream()):
            model = DDP(nn.Linear(4, 4).cuda())
        for step in range(3 + rank):
            model(ones()).sum().backward()  # <-
            ones().cpu()
        dist.barrier(groups[0])
        """,
        MISSING,
        "DDP's gradient all-reduce",
        groups=1,
    ),
    "tensor-parallel-forward-on-one-rank": hang(
        """
        from torch.distributed.tensor import init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor"))
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        model(ones((2, 4))).sum().backward()
        if rank == 3:
            model(ones((2, 4))).sum().item()  # <-
        dist.barrier()
        """,
        MISSING,
        ranks=4,
    ),
    "pipeline-extra-step": hang(
        PIPELINE + "[step() for _ in range(3 - rank)]\ndist.barrier(groups[0])", "deadlock", groups=1
    ),
    "pipeline-with-long-kernels": nccl(
        PIPELINE + "for _ in range(2):\n    kernel(1 + rank / 2)\n    step()\n    ones().cpu()"
    ),
    "fabric-on-rank-zero": Program(
        HELPERS
        + "from lightning.fabric import Fabric\nfabric = Fabric(accelerator='gpu', devices=size)\nfabric.launch()\n"
        "fabric.barrier()\nif rank == 0:\n    fabric.all_gather(ones()).cpu()  # <-\nfabric.barrier()",
        MISSING,
        backend=None,
        gpus=True,
        hangs=True,
    ),
    # CUDA graphs.
    "replayed-on-one-rank-and-eager-on-the-other": nccl(
        """
        data, graph = ones(), torch.cuda.CUDAGraph()
        if rank == 0:
            with torch.cuda.graph(graph):
                dist.all_reduce(data)
                time.sleep(1.5)
        for _ in range(3):
            graph.replay() if rank == 0 else dist.all_reduce(data)
        """
    ),
    "replayed-once-too-often": hang(
        """
        data, graph = ones(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(data)  # <-
        [graph.replay() for _ in range(2 + rank)]
        """,
        MISSING,
    ),
    # Today's releases.
    "shared-gpu": nccl(
        "dist.all_reduce(torch.ones(1, device=min(rank, 1)), group=dist.new_group())  # <-",
        "duplicate-device",
        ranks=3,
        blamed=[1, 2],
    ),
    "gather-into-one-tensor": hang(
        "dist.gather_single(ones(4 + rank), ones((size, 4)) if rank == 0 else None)  # <-", MISMATCH, "shape (5,)"
    ),
    **{
        f"{backend}-{name}": crossed(SYNC, pause, *expected, joining=repr(backend))
        for backend in ("nccl2", "nccl-lazy", *["nccl-legacy"] * (not IS_NCCL2))
        for name, pause, *expected in (("sleeps", "time.sleep(1)"), ("hangs", "data.cpu()", "deadlock"))
    },
    "without-flight-recorder": with_setting("os.environ['TORCH_FR_BUFFER_SIZE'] = '0'", "data.cpu()", "deadlock"),
    "blocking-wait-hangs": with_setting(BLOCKING, "data.cpu()", "deadlock"),
    "blocking-wait-beside-a-long-kernel": with_setting(BLOCKING, "kernel(1); data.cpu()", first=ASYNC),
    "debug-detail": with_setting("dist.set_debug_level(dist.DebugLevel.DETAIL)", "pass", "deadlock"),
    "changes-before-waiting": nccl(ON_THE_GPU + CHANGES_EARLY, "unwaited-result"),
    "changes-only-what-is-free": nccl(ON_THE_GPU + CHANGES_IN_TIME),
    "aborts-a-group-and-goes-on": nccl(
        """
        if rank == 0:
            dist.all_reduce(ones(), group=groups[0])
            dist.distributed_c10d._abort_process_group(groups[0])
        kernel(1)
        torch.cuda.synchronize()
        dist.barrier()
        """,
        groups=1,
    ),
}


@pytest.fixture(scope="module")
def outcomes(standin, tmp_path_factory):
    return run_table(PROGRAMS, tmp_path_factory.mktemp("programs"), on_standin=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gets_its_one_finding_or_none(outcomes, name):
    check(PROGRAMS[name], *outcomes[name])
