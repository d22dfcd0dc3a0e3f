"""Each program prints what it can tell of itself, which must be the same with devcheck as without."""

import subprocess

import pytest
from on_standin import HELPERS
from support import script, torchrun, watch

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("standin")]

START = """
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
def say(*values):
    if rank == 1:
        print(*values)
class Net(nn.Sequential):
    def forward(self, batch):
        return self[2](self[1](self[0](batch)) * 2)
def net():
    return Net(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).cuda()
def sharded():
    from torch.distributed.fsdp import fully_shard
    model = net()
    return [fully_shard(each) for each in (model[0], model[2], model)][-1]
def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
"""

NEVER_WAITS = """
model = DDP(net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = torch.utils.data.DataLoader(torch.ones(4, 2, 8).cuda(), batch_size=None)
[step(model, optimizer, ones((2, 8))) for _ in range(11)]  # DDP itself waits, to time its first ten steps
torch.cuda.synchronize()
kernel(3)
done = torch.cuda.current_stream().record_event()
torch.cuda.set_sync_debug_mode("error")
[step(model, optimizer, batch) for batch in batches]
say("the kernel has ended:", done.query())
"""
HOLDS_NO_MEMORY = """
model = DDP(net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(range(3), collate_fn=lambda _: ones((8, 50_000)).t())
for batch in loader:
    step(model, optimizer, batch)
    dist.all_reduce(ones(1000), async_op=True).wait()
    del batch
    kernel(0.3)  # so that the monitor asks what is incomplete
    dist.broadcast(ones(), 0)
    torch.cuda.synchronize()
    time.sleep(0.3)  # for torch's watchdog to let go of its work
    say(torch.cuda.memory_allocated())
import gc
gc.disable()
def linger(activations):
    time.sleep(1.2)  # so that the monitor sees this frame
linger(ones(1000))
time.sleep(0.1)
say(torch.cuda.memory_allocated())
say([torch._C._cuda_hasPrimaryContext(index) for index in range(2)])
"""
CAPTURES = """
stream, batch = torch.cuda.Stream(), ones((2, 8))
with torch.cuda.stream(stream):
    model = DDP(net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    [step(model, optimizer, batch) for _ in range(11)]
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, stream=stream):
    time.sleep(1.5)  # so that the monitor looks meanwhile
    step(model, optimizer, batch)
    dist.broadcast(batch, 0)
[graph.replay() for _ in range(3)]
say("replayed")
"""
COMPILES = """
from torch._dynamo.utils import counters
import torch.distributed._functional_collectives as functional
def report(name):
    say(name, sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"])
    counters.clear()
    torch._dynamo.reset()
for name, model in (("ddp", DDP(net())), ("fsdp", sharded())):
    optimizer, compiled = torch.optim.SGD(model.parameters(), lr=0.1), torch.compile(model, backend="aot_eager")
    [step(compiled, optimizer, ones((2, 8))) for _ in range(3)]
    report(name)
    [torch.compile(step, backend="aot_eager")(model, optimizer, ones((2, 8))) for _ in range(3)]
    report(f"{name}, the whole step")
layers, side = net(), torch.cuda.Stream()
def whole(batch):
    dist.all_reduce(batch)
    return functional.all_reduce(layers.to(batch.device).cuda()(batch), "sum", dist.group.WORLD) + 1
def with_streams(batch):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return batch + 1
torch.compile(whole, backend="aot_eager", fullgraph=True)(ones((2, 8)))
report("whole")
torch.compile(with_streams, backend="eager")(ones())
report("streams")
"""
SHOWS_ITS_OPERATORS = """
from torch.distributed.tensor.debug import CommDebugMode
def reduce_often():
    for _ in range(3):
        dist.all_reduce(ones())
profiler, mode, hooked = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]), CommDebugMode(), []
import contextlib
for at, watcher in enumerate([contextlib.nullcontext(), profiler, mode, contextlib.nullcontext()]):
    if at == 3:
        dist.group.WORLD.register_pre_hook(1, lambda call: hooked.append(call.name))
    with watcher:
        reduce_often()
say(sum(event.name == "c10d::allreduce_" for event in profiler.events()), mode.get_total_counts(), len(hooked))
dist.group.WORLD.unregister_pre_hook(1)
"""


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (NEVER_WAITS, "the kernel has ended: False"),
        (HOLDS_NO_MEMORY, "[False, True]"),
        (CAPTURES, "replayed"),
        (COMPILES, "whole 0 1"),
        (SHOWS_ITS_OPERATORS, "3 3 3"),
    ],
    ids=["never-waits", "holds-no-memory", "captures", "compiles", "shows-its-operators"],
)
def test_a_job_cannot_tell_that_it_is_watched(body, says):
    command = [*torchrun(), script(HELPERS + START + body + "torch.cuda.synchronize()\nsys.stdout.flush()\n")]
    plain = subprocess.run(command, capture_output=True, text=True)
    assert plain.returncode == 0 and says in plain.stdout, plain.stderr
    # The digests of a stand-in's parameters are of whatever was in memory.
    done = watch(*command, options=["--ignore", "replica-divergence", "--ignore", "duplicate-data"])
    done.assert_clean()
    assert done.stdout == plain.stdout


def test_values_that_come_back_from_the_gpu_later_are_still_compared():
    body = """
model = DDP(net())
optimizer = torch.optim.Adam(model.parameters(), capturable=True)
optimizer.param_groups[0]["lr"] = torch.tensor(0.1).cuda()
batches = [torch.full((2, 8), float(index)).cuda() for index in range(4)]
[step(model, optimizer, batch) for batch in batches]
torch.cuda.synchronize()
"""
    done = watch(*torchrun(), script(HELPERS + START + body), options=["--ignore", "replica-divergence"])
    assert done.codes == ["duplicate-data"], done.stderr
