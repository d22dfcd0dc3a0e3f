"""Code that is not torch's own sees the GPUs, and its kernels and graphs run."""

from importlib.util import find_spec

import pytest
import torch
from programs import Program, check, run_table

pytestmark = pytest.mark.smoke
MISMATCH, INTERPRETED = "device-mismatch", "ran in its interpreter"


def alone(body, *expected):
    return Program(body, *expected, gpus=True, one_process=True)


def ranks(body, *expected):
    return Program(body, *expected, backend="nccl", gpus=True)


DOUBLE = """
@torch.library.custom_op("mine::double", mutates_args=(){})
def double(x: torch.Tensor) -> torch.Tensor:
    return x * torch.full(x.shape, 2.0{})  # <-
double.register_autograd(lambda context, gradient: gradient * 2)
x = torch.ones(2, device=1, requires_grad=True)
(double(x) + x).sum().backward()
assert str(x.grad.device) == "cuda:1" and x.grad.tolist() == [3, 3]
"""
TRAINING = """
def train(graphed, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).cuda())
    optimizer = torch.optim.Adam(model.parameters(), 0.1, capturable=True)
    batch, losses = torch.randn(8, 4).cuda() + rank, []
    def step():
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss
    for _ in range(2):
        step(), optimizer.zero_grad()
    if graphed:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = step()
    for _ in range(3):
        batch.copy_(torch.randn(8, 4) + rank)
        if graphed:
            graph.replay()
        else:
            loss = step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses, [getattr(each, "_local_tensor", each).tolist() for each in model.state_dict().values()]
"""
SOFTPLUS = """
import triton, triton.language as tl
from triton.language.extra import libdevice
@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], key=["count"])
@triton.jit
def kernel(given, result, total, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(given + at, at < count, 0)
    tl.store(result + at, libdevice.log1p(tl.exp((values * values - 1.5).to(tl.float32))), at < count)
    tl.atomic_add(total, tl.sum(values).to(tl.float32))
def softplus(x):
    result, total = torch.empty_like(x), torch.zeros((), device="cuda")
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, result, total, len(x))  # <-
    return result, total
def check(x, result, total):
    torch.testing.assert_close((result, total), (nn.functional.softplus(x * x - 1.5), x.float().sum()))
"""

PROGRAMS = {
    "subclass-sees-the-gpu": alone(
        """
        class Shifted(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                result = super().__torch_function__(function, types, args, kwargs)
                return result + torch.ones(2, device=args[0].device) if function is torch.sin else result
        result = torch.sin(torch.zeros(2, device=1).as_subclass(Shifted))
        assert (type(result), str(result.device), result.tolist()) == (Shifted, "cuda:1", [1, 1])
        """
    ),
    "hooks-on-saved-tensors-see-the-gpu": alone(
        """
        seen = []
        def pack(tensor):
            seen.append(str(tensor.device))
            return tensor.device, tensor.cpu()
        x, host = torch.ones(2, device=1, requires_grad=True), torch.ones(2, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
            loss = x.exp().sin().sum().cpu() + host.exp().sum()
        loss.backward()
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            x.exp().sum().backward()
        assert seen == ["cuda:1", "cuda:1", "cpu"] and str(x.grad.device) == "cuda:1"
        """
    ),
    "operator-with-a-kernel-for-each-device": alone(
        """
        library = torch.library.Library("mine", "DEF")
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * 2, "CUDA")
        library.impl("scale", lambda x: x * 3, "CPU")
        results = [torch.ops.mine.scale(torch.ones((), device=device)) for device in ("cuda:1", "cpu")]
        assert [(each.item(), str(each.device)) for each in results] == [(2, "cuda:1"), (3, "cpu")]
        """
    ),
    "custom-operator": alone(DOUBLE.format("", ", device=x.device")),
    "custom-operator-only-for-cuda": alone(DOUBLE.format(", device_types='cuda'", ", device=x.device")),
    "custom-operator-with-a-cpu-tensor": alone(DOUBLE.format("", ""), MISMATCH),
    "custom-operator-in-a-graph": alone(
        DOUBLE.format("", ", device='cuda:1'") + "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):\n"
        "    y = double(x.detach())\nx.detach().fill_(4), graph.replay()\nassert y.tolist() == [8, 8]"
    ),
    "graph-equals-eager": alone(TRAINING + "assert train(True) == train(False)"),
    "graph-with-fsdp": ranks(
        TRAINING + "from torch.distributed.fsdp import fully_shard\n"
        "assert train(True, fully_shard) == train(False, fully_shard)"
    ),
    "graph-runs-only-when-replayed": ranks(
        """
        total, scale, calls = torch.ones(2).cuda(), torch.tensor(2.0), []
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            calls.append(torch.cuda.is_current_stream_capturing())
            dist.all_reduce(total.mul_(scale))
            noise, host = torch.rand(2, device="cuda"), torch.zeros(1)
        assert total.tolist() == [1, 1]
        scale.fill_(9), host.fill_(9), graph.replay()
        first = noise.clone()
        graph.replay()
        assert (total.tolist(), host.item(), calls) == ([16, 16], 9, [True]) and not first.equal(noise)
        """
    ),
    "graph-replayed-on-one-rank": ranks(
        """
        data = torch.ones(2).cuda()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(data)
        if rank == 0:
            graph.replay()  # <-
        """,
        "missing-collective",
    ),
    "graph-reads-a-value": alone(
        "x = torch.ones(1).cuda()\nwith torch.cuda.graph(torch.cuda.CUDAGraph()):\n    x.item()  # <-",
        "rank-crash",
        "not permitted when stream is capturing",
    ),
    "graphed-callable": alone(
        """
        model, x = nn.Linear(2, 2).cuda(), torch.randn(3, 2).cuda()
        expected = torch.autograd.grad(model(x).square().sum(), model.weight)[0]
        torch.cuda.make_graphed_callables(model, (torch.zeros_like(x),))(x).square().sum().backward()
        assert model.weight.grad.equal(expected)
        """
    ),
    "attention-on-sharded-heads": ranks(
        """
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
        torch.manual_seed(0)
        mesh, attend = init_device_mesh("cuda", (2,)), nn.functional.scaled_dot_product_attention
        whole, mask = torch.randn(2, 4, 3, 8).cuda().requires_grad_(), torch.randn(3, 3).cuda()
        part = distribute_tensor(whole.detach(), mesh, [Shard(1)]).requires_grad_()
        result = attend(part, part, part, distribute_tensor(mask, mesh, [Replicate()]))
        assert result.placements == (Shard(1),)
        result.full_tensor().square().sum().backward()
        attend(whole, whole, whole, mask).square().sum().backward()
        torch.testing.assert_close(part.grad.full_tensor(), whole.grad)
        """
    ),
    "copies-between-gpus": alone(
        """
        from torch.nn.parallel import comm
        images = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
        assert all(part.is_contiguous(memory_format=torch.channels_last) for part in comm.scatter(images, (0, 1)))
        parts = comm.scatter(images, out=[torch.empty(1 + 2 * gpu, 3, 2, 2, device=gpu) for gpu in (0, 1)])
        assert comm.gather(parts, out=torch.empty(4, 3, 2, 2)).equal(images)
        """
    ),
}
if hasattr(torch.overrides, "redispatch_function"):
    PROGRAMS |= {
        "function-that-can-be-overridden": ranks(
            """
            def count(x):
                if torch.overrides.has_torch_function_unary(x):
                    return torch.overrides.handle_torch_function(count, (x,), x)
                dist.all_reduce(total := torch.ones(1, device=x.device))
                return total, x.cpu()
            total, copy = count(torch.ones(2).cuda())
            assert (total.item(), total.get_device(), copy.is_cpu) == (2, rank, True)
            """
        ),
        "flex-attention": alone(
            """
            from torch.nn.attention.flex_attention import create_block_mask, flex_attention
            x, slopes = torch.randn(1, 2, 128, 16, device=1, requires_grad=True), torch.ones(2, device=1)
            mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 2, 128, 128, x.device)
            result = torch.compile(flex_attention)(x, x, x, lambda score, b, h, q, k: score * slopes[h], mask)
            expected = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
            gradients = [torch.autograd.grad(each.sum(), x)[0] for each in (result, expected)]
            torch.testing.assert_close((result, gradients[0]), (expected, gradients[1]), atol=1e-4, rtol=1e-4)
            """
        ),
    }
if find_spec("triton"):  # it comes with torch's CUDA build
    PROGRAMS |= {
        "triton": alone(
            SOFTPLUS + "for dtype in (torch.float32, torch.bfloat16):\n"
            "    check(x := torch.arange(-5, 6, device=0).to(dtype) / 2, *softplus(x))",
            None,
            INTERPRETED,
        ),
        "triton-in-a-graph": alone(
            SOFTPLUS + "x = torch.zeros(6).cuda()\nwith torch.cuda.graph(graph := torch.cuda.CUDAGraph()):\n"
            "    results = softplus(x)\nx.normal_(), graph.replay(), check(x, *results)",
            None,
            INTERPRETED,
        ),
        "triton-with-a-cpu-tensor": alone(SOFTPLUS + "softplus(torch.ones(3))", "rank-crash", "(cpu tensor?)"),
    }


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_table(PROGRAMS, tmp_path_factory.mktemp("programs"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_as_it_would_on_gpus(outcomes, name):
    check(PROGRAMS[name], *outcomes[name])
