"""Asynchronous all-reduces whose tensors are changed in place, for gloo and for NCCL."""

CHANGES_EARLY = """
weight = nn.Parameter(torch.ones(4))
optimizer = torch.optim.SGD([weight], 0.1)
for step in range(4):
    weight.grad = torch.ones(4)
    work = dist.all_reduce(weight.grad, async_op=True)  # <-
    step == 3 or work.wait()
    weight.grad /= size
    optimizer.step()
dist.barrier()
"""
CHANGES_IN_TIME = """
def poll(work):
    while not work.is_completed():
        time.sleep(0.001)
ways = [
    lambda work: work.wait(),
    lambda work: work.get_future().then(lambda done: done.value()[0].div_(2)).wait(),
    lambda work: dist.barrier(),
    lambda work: torch.cuda.synchronize() if x.is_cuda else work.wait(),
    lambda work: (thread := threading.Thread(target=work.wait), thread.start(), thread.join()),
    poll,
]
for way in ways * 3:
    way(work := dist.all_reduce(x := torch.ones(4), async_op=True))
    x /= 2
    work.wait()
flat = torch.ones(8)
work = dist.all_reduce(flat[:4], async_op=True)
flat[4:] += 1
work.wait()
for op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
    work = dist.all_reduce(x, op, async_op=True)
    time.sleep(0.1), op == dist.ReduceOp.SUM and x.unsqueeze_(0), work.wait()
with torch.inference_mode():
    dist.all_reduce(torch.ones(4), async_op=True).wait()
holders = sys.getrefcount(x)
dist.all_reduce(x, async_op=True).wait(), dist.barrier(), time.sleep(0.3)
assert sys.getrefcount(x) == holders
"""
