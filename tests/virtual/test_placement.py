import pytest
from programs import Program, check, run_table


def ranks(body, *expected, **options):
    return Program(body, *expected, **{"backend": "nccl", "gpus": True, **options})


def alone(body, *expected):
    return Program(body, *expected, gpus=True, one_process=True)


SCALED = """
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 2)
        self.scale = torch.ones(2){}
        self.heads = [nn.Linear(2, 2)]
    def forward(self, x):
        return {}  # <-
"""
MISMATCH = "device-mismatch"

PROGRAMS = {
    "plain-attribute": alone(
        SCALED.format("", "self.net(x) * (2 * self.scale)") + "Scaled().cuda()(torch.ones(2, device=0))",
        MISMATCH,
        "`self.scale` is a plain attribute, so `.to()` did not move it",
    ),
    "plain-attribute-in-replica": alone(
        SCALED.format(".cuda()", "self.net(x) * self.scale") + "nn.DataParallel(Scaled().cuda())(torch.ones(4, 2))",
        MISMATCH,
        "`self.scale` is a plain attribute, so DataParallel did not copy it",
    ),
    "plain-list-of-modules": alone(
        SCALED.format("", "self.heads[0](x)") + "Scaled().cuda()(torch.ones(2, device=0))", MISMATCH, "nn.ModuleList"
    ),
    "model-not-moved": alone(
        "model = nn.Sequential(nn.Conv1d(1, 1, 1))\nmodel(torch.ones(1, 1).cuda())  # <-",
        MISMATCH,
        "the module `model` was not moved",
    ),
    "input-not-moved": alone(
        "x = torch.ones(2)\nnn.Linear(2, 2).cuda()(x)  # <-", MISMATCH, "`x` is on cpu and meets one on cuda:0"
    ),
    "batch-class": alone(
        """
        class PairBatch:
            def __init__(self):
                self.query = torch.ones(2)
        batch = PairBatch()
        nn.Linear(2, 2).cuda()(batch.query)  # <-
        """,
        MISMATCH,
        "`batch` is a `PairBatch`, which has no `.to()`",
    ),
    "loaded-onto-another-gpu": alone(
        """
        torch.save(torch.ones(2).cuda(), "mean.pt")
        torch.cuda.set_device(1)
        mean = torch.load("mean.pt")
        torch.ones(2).cuda() - mean  # <-
        """,
        MISMATCH,
        "`torch.load` put its data there, at buggy.py:13",
    ),
    "numpy-of-an-output": alone(
        "model = nn.Linear(2, 2).cuda()\nscores = model(torch.ones(2).cuda()).detach()\nscores.numpy()  # <-",
        MISMATCH,
        "`scores` is on cuda:0, where a host tensor is needed",
    ),
    "cpu-tensor-in-backward": alone(
        """
        weight = torch.ones(2, device=0, requires_grad=True)
        weight.register_hook(lambda gradient: gradient * torch.ones(2))  # <-
        weight.sum().backward()
        """,
        MISMATCH,
    ),
    "cuda-in-a-forked-worker": alone(
        """
        torch.ones(1).cuda()
        collate = lambda _: torch.ones(1).cuda()  # <-
        list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=collate))
        """,
        "rank-crash",
        "raised RuntimeError: Cannot re-initialize CUDA in forked subprocess",
    ),
    "cpu-tensor-sent": ranks(
        "(dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)  # <-", "cpu-collective", "NCCL takes only CUDA"
    ),
    "cpu-tensor-on-one-rank": ranks(
        "total = torch.ones(1) if rank else torch.ones(1).cuda()\ndist.all_reduce(total)  # <-",
        "cpu-collective",
        "rank 1 calls `all_reduce()` with `total` on the CPU",
    ),
    "objects-without-set-device": ranks(
        "dist.init_process_group('nccl')\ndist.all_gather_object([None] * size, rank)  # <-",
        "duplicate-device",
        "ranks 0-1 share GPU 0",
        backend=None,
    ),
    "one-visible-gpu-for-all": ranks(
        "os.environ['CUDA_VISIBLE_DEVICES'] = '1'\ndist.init_process_group('nccl', device_id=0)  # <-",
        "duplicate-device",
        "share GPU 1",
        backend=None,
    ),
    "memory-of-every-gpu-is-asked": ranks(
        "[torch.cuda.mem_get_info(gpu) for gpu in range(size)]  # <-\ndist.all_reduce(torch.ones(1).cuda())",
        "stray-context",
        "memory on each other's GPUs",
        ranks=3,
    ),
    "large-sends-cross": ranks("dist.send(torch.ones(1 << 20).cuda(), 1 - rank)  # <-", "deadlock"),
    "first-sends-cross": ranks("dist.send(torch.ones(1).cuda(), 1 - rank)  # <-", "deadlock"),
    "first-asynchronous-receives-cross": ranks(
        "dist.irecv(torch.ones(1).cuda(), 1 - rank)  # <-\ndist.send(torch.ones(1).cuda(), 1 - rank)", "deadlock"
    ),
    "reductions": ranks(
        """
        dist.reduce(own := torch.full((2,), 1.0 + rank).cuda(), 1)
        assert own.tolist() == [[1, 1], [3, 3]][rank]
        doubling = dist._make_nccl_premul_sum(2.0)
        dist.all_reduce(total := torch.ones(2).cuda(), doubling)
        dist.reduce_scatter_tensor(part := torch.zeros(1).cuda(), total, doubling)
        assert (total.tolist(), part.item()) == ([4, 4], 16)
        """
    ),
    "bound-groups-are-split": ranks(
        """
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        assert dist.group.WORLD.bound_device_id.index == rank and not torch.cuda.is_initialized()
        mesh = dist.init_device_mesh("cuda", (2, 2))
        for group, expected in ((mesh.get_group(0), 2 + rank % 2 * 2), (dist.new_group([0, 1, 2, 3]), 6)):
            dist.all_reduce(total := torch.tensor(rank).cuda(), group=group)
            assert (total.item(), total.get_device()) == (expected, rank)
        """,
        backend=None,
        ranks=4,
    ),
    "bound-group-made-by-its-members-only": ranks(
        """
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        if rank < 2:
            dist.new_group([0, 1])  # <-
        dist.barrier()
        """,
        "missing-collective",
        backend=None,
        ranks=3,
    ),
    "small-send-is-never-received": ranks(
        "(dist.recv if rank else dist.send)(torch.ones(1).cuda(), 1 - rank)\n"
        "if rank == 0:\n    dist.send(torch.ones(1).cuda(), 1)  # <-\ndist.barrier()\ndist.destroy_process_group()",
        "missing-collective",
    ),
    "small-sends-are-buffered": ranks(
        """
        sent, got = torch.full((4,), rank).cuda(), torch.zeros(4).long().cuda()
        [dist.send(sent, 1 - rank) if rank == sender else dist.recv(got, sender) for sender in (0, 1)]
        dist.send(sent, 1 - rank, tag=rank)
        sent.fill_(9)
        dist.recv(got, 1 - rank, tag=7)
        assert got.tolist() == [1 - rank] * 4
        """
    ),
    "batched-exchange": ranks(
        """
        got = torch.zeros(1 << 20).cuda()
        exchange = [dist.P2POp(dist.isend, got + rank, 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)]
        [work.wait() for work in dist.batch_isend_irecv(exchange)]
        assert got[0] == 1 - rank
        """
    ),
    "what-only-gloo-refuses": ranks(
        """
        parts = [torch.zeros(1 + other, 2).cuda() for other in range(size)]
        dist.all_gather(parts, torch.full((1 + rank, 2), 1.0 + rank).cuda(), async_op=True).wait()
        assert [part.sum().item() for part in parts] == [2, 8]
        stacked = torch.zeros(size, 2).cuda()
        dist.all_gather_into_tensor(stacked, torch.full((2,), 1.0 + rank).cuda())
        own = torch.zeros(2).cuda()
        dist.reduce_scatter_tensor(own, stacked, dist.ReduceOp.AVG)
        assert own.tolist() == [1 + rank] * 2
        """
    ),
    "what-nccl-takes-and-gloo-does-not": ranks(
        """
        def full(length, value):
            return torch.full((length,), value, device="cuda")
        parts = [full(rank + 1, 0), full(rank + 1, 0)]
        dist.all_to_all(parts, [full(peer + 1, 10 * rank + peer) for peer in range(size)])
        assert [part.tolist() for part in parts] == [[rank] * (rank + 1), [10 + rank] * (rank + 1)]
        work = dist.reduce_scatter(own := full(rank + 1, 0), [full(1, 3), full(2, 4)], async_op=True)
        assert work.wait(timedelta(minutes=1)) and own.tolist() == [[6], [8, 8]][rank]
        dist.all_reduce(mean := full(1, 3 + rank), dist.ReduceOp.AVG)
        dist.all_reduce(flag := full(1, True))
        assert (mean.item(), flag.view(torch.uint8).item()) == (3, 1)
        """
    ),
    "synchronising-waits-for-collectives": ranks(
        """
        for _ in range(20):
            dist.all_reduce(total := torch.ones(2).cuda(), async_op=True)
            dist.reduce_scatter_tensor(own := torch.zeros(1).cuda(), torch.ones(2).cuda(), async_op=True).wait()
            own += 1
            dist.all_reduce(last := torch.ones(2).cuda(), async_op=True)
            torch.cuda.synchronize()
            assert (total[0], own[0], last[0]) == (2, 3, 2)
        """
    ),
    "synchronising-on-a-collective-of-one-rank": ranks(
        """
        if rank == 0:
            dist.all_reduce(torch.ones(1).cuda(), async_op=True)  # <-
        torch.cuda.synchronize()
        dist.barrier()
        """,
        "missing-collective",
    ),
    "each-rank-sees-one-gpu": ranks(
        """
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
        dist.init_process_group()
        assert torch.cuda.device_count() == 1
        model = DDP(nn.Linear(1, 1).cuda())  # held, as a wrapper that is collected takes its all-reduce with it
        model(torch.ones(1).cuda()).backward()
        """,
        backend=None,
    ),
    "ranks-share-a-gpu-over-gloo": ranks(
        "dist.init_process_group('gloo')\ndist.all_reduce(torch.ones(1).cuda())\ndist.barrier()", backend=None
    ),
    "cpu-and-gpu-backends": ranks(
        "dist.all_reduce(torch.ones(1))\ndist.all_reduce(torch.ones(1).cuda())\ndist.all_gather_object([0] * size, 1)",
        backend="cpu:gloo,cuda:nccl",
    ),
    "stored-method-keeps-the-original-module": alone(
        """
        class Model(nn.Linear):
            def run(self, x):
                return x @ self.weight  # <-
        model = Model(2, 2).cuda()
        model.forward = model.run
        nn.DataParallel(model)(torch.ones(2, 2))
        """,
        "device-mismatch",
        "`self` is the original module",
    ),
    "one-process-uses-both-gpus": alone(
        """
        first, second = nn.Linear(2, 2).cuda(0), nn.Linear(2, 2).cuda(1)
        optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])
        second(first(torch.ones(2, device=0)).to(1)).sum().backward()
        optimizer.step()
        """
    ),
    "sync-batchnorm-equals-one-big-batch": ranks(
        """
        torch.manual_seed(0)
        data, weights = torch.randn(7, 3, 2), torch.randn(7, 3, 2)
        own, whole = data.split([3, 4])[rank].cuda().requires_grad_(), data.clone().requires_grad_()
        synced, plain = nn.SyncBatchNorm(3).cuda(), nn.BatchNorm1d(3)
        (synced(own) * weights.split([3, 4])[rank].cuda()).sum().backward()
        (plain(whole) * weights).sum().backward()
        dist.all_reduce(synced.weight.grad)
        torch.testing.assert_close(own.grad.cpu(), whole.grad.split([3, 4])[rank])
        torch.testing.assert_close(synced.weight.grad.cpu(), plain.weight.grad)
        torch.testing.assert_close(synced.running_var.cpu(), plain.running_var)
        """
    ),
    "training-gives-the-cpus-weights": alone(
        """
        def train(device, make_optimizer):
            torch.manual_seed(0)
            layers = nn.Conv1d(3, 8, 1), nn.BatchNorm1d(8), nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
            model = nn.Sequential(*layers).to(device)
            optimizer = make_optimizer(model.parameters())
            for _ in range(10):
                optimizer.zero_grad()
                model(torch.randn(5, 3, 4).to(device))[..., 0].square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
            return [value.cpu() for value in model.state_dict().values()]
        for make in (torch.optim.AdamW, lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9)):
            assert all(map(torch.equal, train("cuda:1", make), train("cpu", make)))
        """
    ),
    "default-device-and-tensor-type": alone(
        """
        torch.set_default_device("cuda:1")
        assert str(nn.Linear(1, 1)(torch.ones(1)).device) == str(torch.get_default_device()) == "cuda:1"
        torch.set_default_device(None)
        assert torch.ones(1).is_cpu and torch.ones(1).cuda().is_cuda
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
        assert torch.ones(1).is_cuda
        """
    ),
    "unseeded-ranks-draw-their-own-numbers": ranks(
        """
        drawn = [None] * size
        dist.all_gather_object(drawn, torch.rand(1, device="cuda").item())
        assert len(set(drawn)) == 2
        """
    ),
    "shards-are-initialised-on-their-gpus": ranks(
        """
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(nn.Linear(4, 4, device="meta")).to_empty(device="cuda")
        torch.manual_seed(0)
        model.reset_parameters()
        weight = nn.functional.dropout(model.weight, 0.01).full_tensor()
        assert weight.is_cuda and not weight[:2].equal(weight[2:])
        """
    ),
    "storage-in-a-garbage-cycle": alone(
        """
        import gc
        tensor = torch.ones(1, device=1)
        cycle = [tensor.untyped_storage()]
        cycle.append(cycle)
        del cycle
        gc.collect()
        assert tensor.device == torch.device("cuda:1")
        """
    ),
    "object-with-a-field-named-as-torchs": alone(
        """
        class Registry:
            def __init__(self):
                self._modules = {"encoder", "decoder"}
        registry, scale = Registry(), torch.ones(2)
        torch.ones(2, device=0) * scale  # <-
        """,
        MISMATCH,
        "`scale`",
    ),
    "profiler": alone(
        """
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.ones(2, device=0).sum()
        assert "aten::sum" in profile.key_averages().table(sort_by="cuda_time_total")
        """
    ),
    "communication-hook": ranks(
        """
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook as power
        low_rank = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
        for state, hook in ((None, default_hooks.fp16_compress_hook), (low_rank, power.powerSGD_hook)):
            model = DDP(nn.Linear(8, 8).cuda(), gradient_as_bucket_view=True)
            model.register_comm_hook(state, hook)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(4):
                model(torch.randn(8).cuda() + rank).sum().backward()
                optimizer.step()
        """
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_table(PROGRAMS, tmp_path_factory.mktemp("programs"))


@pytest.mark.smoke
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_fails_where_a_gpu_node_would_and_only_there(outcomes, name):
    check(PROGRAMS[name], *outcomes[name])
