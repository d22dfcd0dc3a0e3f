"""A job prints the same with devcheck as without it."""

import subprocess
from pathlib import Path

import pytest
from support import forking_script, script, watch

pytestmark = pytest.mark.smoke

OBJECTS = """
import gc, random, weakref, torchmetrics
gc.disable()
def show(*values):
    rank or print(*values, flush=True)
def freed_at_once():
    teacher, metric = nn.Linear(2, 2), torchmetrics.SumMetric()
    batch = next(iter(torch.utils.data.DataLoader(torch.randn(4, 2), 2)))
    student, head = DDP(nn.Linear(2, 2)), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*student.parameters(), *head.parameters()], 0.1)
    output = student(batch)
    head(output).sum().backward(), optimizer.step(), metric.update(1.0), metric.compute()
    held = [weakref.ref(each) for each in (teacher, batch, output, student, student.module.weight, optimizer)]
    del teacher, batch, output, student, optimizer
    show([each() is None for each in held])
def settings_stay(rate=0.1):
    settings = locals()
    metric = torchmetrics.SumMetric()
    metric.update(1.0), metric.compute()
    show(sorted(settings))
torch.optim.SGD(nn.Linear(1, 1).parameters())  # the first one imports the compiler, which keeps frames
freed_at_once(), settings_stay()
"""
USERS_CODE = """
import collections.abc, random, torchmetrics
from torch.utils._python_dispatch import TorchDispatchMode
ran = collections.Counter()
def counting(name, result):
    return lambda *_, **__: ran.update([name]) or result
class Lazy(collections.abc.Mapping):
    __getitem__ = lambda *_: ran.update(["item"]) or torch.randn(2, 4)
    __iter__, __len__ = lambda _: iter("x"), counting("length", 1)
class Proxy:
    __class__, __dict__ = property(counting("class", int)), property(counting("dict", {}))
class Rows(list):
    __iter__ = counting("rows", iter(()))
class Loss(float):
    __float__ = counting("float", 1.0)
class Refusal(Exception):
    __str__ = counting("text", "no")
class Net(nn.Linear):
    def forward(self, batch, *others):
        return super().forward(batch["x"])
    def named_modules(self, *args, **kwargs):
        return ran.update(["modules"]) or super().named_modules(*args, **kwargs)
class Counting(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        ran.update([str(operator)] * (operator.namespace == "aten"))
        return operator(*args, **kwargs or {})
torch.manual_seed(rank), random.seed(0)
model, proxy, metric = DDP(Net(4, 1)), Proxy(), torchmetrics.SumMetric()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
with Counting():
    for _ in range(3):
        model(Lazy(), Rows([1])).sum().backward(), optimizer.step(), plateau.step(Loss(1))
metric.update(1.0), metric.compute()
try:
    raise Refusal
except Refusal:
    dist.barrier()
rank or print(sorted(ran.items()), torch.rand(1), random.random())
"""
WARNINGS = """
import warnings
def show(message, category, file, line, *_):
    rank or print(category.__name__, os.path.basename(file), line, str(message)[:30])
warnings.showwarning = show
class Rows(torch.utils.data.Dataset):
    def __getitem__(self, at):
        return warnings.warn("old rows", DeprecationWarning, stacklevel=6) or at
    __len__ = lambda _: 1
net = nn.Linear(1, 1)
DDP(net, check_reduction=True)
DDP(net, check_reduction=True)
list(torch.utils.data.DataLoader(Rows()))
net(torch.ones(1)).square().backward(create_graph=True)
optimizer = torch.optim.SGD(net.parameters())
for _ in range(2):
    torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).step(1, epoch=1)
alone = dist.new_group([1])
dist.barrier(alone)
dist.barrier()
"""


@pytest.mark.parametrize("body", [OBJECTS, USERS_CODE, WARNINGS], ids=["objects", "user's code", "warnings"])
def test_watching_keeps_nothing_alive_runs_nothing_and_moves_no_warning(body):
    plain = subprocess.run(["python", forking_script(body)], capture_output=True, text=True, check=True).stdout
    done = watch("python", "train.py")
    done.assert_clean()
    assert plain and done.stdout == plain and "False" not in plain


def test_descriptors_that_the_program_closes_and_reuses_get_no_records():
    script("""
        time.sleep(0.2)  # the monitor has a file open too
        taken = [int(each) for each in os.listdir("/proc/self/fd") if int(each) > 2]
        os.closerange(3, 1024)
        results = os.open("results", os.O_WRONLY | os.O_CREAT)
        for number in taken:
            os.dup2(results, number)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier(), time.sleep(1.2)
        if os.fork() == 0:
            os._exit(len([os.fstat(number) for number in taken]) * 0)
        assert os.wait()[1] == 0
        dist.destroy_process_group()
    """)
    done = watch("python", "train.py")
    done.assert_clean()
    assert Path("results").read_text() == "" and done.document["collectives"] == 1


def test_a_signal_handler_and_the_backend_can_make_tensors_within_a_repeated_collective():
    script("""
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        made, data, parts = [], torch.ones(4), [torch.zeros(4)]
        signal.signal(signal.SIGALRM, lambda *_: made.append(len(torch.empty(1))))
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        while len(made) < 4000:
            dist.all_reduce(data), dist.all_gather(parts, data)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(parts[0].sum().item())
    """)
    done = watch("python", "train.py")
    done.assert_clean()
    assert done.stdout == "4.0\n"
