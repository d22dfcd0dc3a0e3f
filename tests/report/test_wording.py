"""A finding speaks in the user's terms."""

import pytest
from support import forking_script, script, watch


def test_a_skipped_batch_is_told_in_steps_with_the_callers_and_comes_last():
    forking_script("""
        model = DDP(nn.BatchNorm1d(4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            if rank == 1 and step == 2:
                continue
            model(torch.randn(8, 4)).sum().backward()  # <-
            optimizer.step()
        dist.barrier()
    """)
    done = watch("python", "train.py")
    done.assert_blames("missing-collective")
    assert "evaluate" not in done.findings[0]["help"]
    assert "rank 0 ran 4 training forwards, rank 1 ran 3 training forwards" in done.findings[0]["notes"]
    assert "in main\n" in done.stderr and done.stderr.splitlines()[-2].startswith("  help: ")


@pytest.mark.parametrize(
    "first, last, remedy",
    [
        ("pass", 'self["image"](x) if rank else x', "run the same sharded modules in the same order"),
        ('x = self["image"](x)', "x", "run `image` on every rank, on a dummy input"),
    ],
    ids=["from one line", "behind a test"],
)
def test_the_fsdp_module_of_each_side_is_named(first, last, remedy):
    forking_script(
        f"""
        from torch.distributed.fsdp import fully_shard
        class Net(nn.ModuleDict):
            def forward(self, x):
                if rank:
                    {first}
                return self["text"]({last})
        torch.cuda.set_device(rank)
        net = Net(dict(image=nn.Sequential(nn.Linear(2, 6), nn.Linear(6, 2)), text=nn.Linear(2, 2))).cuda()
        [fully_shard(each) for each in (*net.values(), net)]
        net(torch.ones(2).cuda())
        """,
        backend="nccl",
    )
    said = watch("python", "train.py", options=["--virtual-gpus", "2"]).stderr
    assert "all-gather for `image`" in said and "all-gather for `text`" in said, said
    assert f"help: {remedy}" in said, said


def test_a_cell_is_quoted_without_colours_and_the_packages_on_its_stack_are_listed():
    script('''
        import linecache
        cell = r"""
        import markdown_it
        def plugin(_):
            raise ValueError("\\x1b[31mred\\x1b[0m")
        markdown_it.MarkdownIt().use(plugin)
        """
        linecache.cache["/nowhere/7.py"] = len(cell), None, cell.splitlines(True), "/nowhere/7.py"
        exec(compile(cell, "/nowhere/7.py", "exec"))
    ''')
    done = watch("python", "train.py")
    (finding,) = done.findings
    assert finding["summary"] == "rank 0 raised ValueError: red" and "markdown_it" in done.document["versions"]
    assert finding["sites"][0]["source"][0][1].startswith("    raise ValueError(")


def test_a_rank_that_its_parent_kills_is_not_put_down_to_memory():
    script("""
        def main(rank):
            dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            dist.barrier()
            open(f"joined-{rank}", "w").close()
            time.sleep(600) if rank else dist.barrier()
        ranks = [torch.multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in (0, 1)]
        [each.start() for each in ranks]
        while not (os.path.exists("joined-0") and os.path.exists("joined-1")):
            time.sleep(0.01)
        ranks[1].kill(), [each.join() for each in ranks], sys.exit(1)
    """)
    (finding,) = watch("python", "train.py").findings
    assert finding["summary"] == "rank 1 was killed by its own job" and "out-of-memory" not in finding["help"]


@pytest.mark.parametrize(
    ("size", "leaving", "line"),
    [("8", "rank == 1 and at == 2", "break"), ("8 - 5 * rank", "False", "for at, batch")],
    ids=["breaks", "runs-out"],
)
def test_a_hang_in_training_shows_where_the_other_rank_left_the_loop(size, leaving, line):
    forking_script(f"""
        model = DDP(nn.Linear(2, 2))
        for epoch in range(2):
            for at, batch in enumerate(torch.utils.data.DataLoader(torch.randn({size} if epoch else 8, 2) + rank)):
                model(batch).sum().backward()
                if epoch and {leaving}:
                    break
            list(torch.utils.data.DataLoader(range(5)))
        dist.barrier()
    """)
    (finding,) = watch("python", "train.py").findings
    site = finding["sites"][-1]
    assert (site["ranks"], site["label"]) == ([1], "left the loop here, after 3 batches")
    assert site["source"][0][1].strip().startswith(line)
