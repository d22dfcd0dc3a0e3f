import collections
import copy
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import Program, check, run_table
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput

from devcheck.reference import (
    Fields,
    PerSample,
    SyncError,
    aggregate,
    all_gather,
    gather,
    move,
    register,
    scatter,
    shard_sizes,
)
from devcheck.reference.trees import children

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: object
    second: object


class Opaque:
    def __init__(self, inner):
        self.inner = inner


register(Opaque, lambda opaque: {"inner": opaque.inner}, lambda parts: Opaque(**parts))


def batches(samples):
    rows = st.sampled_from([(), (1,), (3, 2)]).map(lambda rest: torch.randn(samples, *rest))
    names = [f"sample {number}" for number in range(samples)]
    ragged = [{"boxes": torch.randn(samples + 1 + number, 4)} for number in range(samples)]
    leaves = (
        rows
        | rows.map(lambda tensor: tensor.numpy())
        | st.integers(0, 4).map([names, ragged, None, "text", True].__getitem__)
    )

    def containers(inner):
        return st.one_of(
            st.dictionaries(st.text("ab", min_size=1), inner, min_size=1, max_size=3),
            st.builds(collections.OrderedDict, x=inner),
            st.builds(Pair, inner, inner),
            st.builds(Frozen, inner, inner),
            st.builds(Opaque, inner),
            st.tuples(rows.map(torch.Tensor.double), inner),
            st.lists(rows, min_size=1, max_size=3).map(Fields),
            st.builds(lambda ids: BatchEncoding({"input_ids": ids}), rows),
            st.builds(BaseModelOutput, last_hidden_state=rows, hidden_states=st.tuples(rows, rows)),
        )

    return st.fixed_dictionaries({"labels": rows, "rest": st.recursive(leaves, containers, max_leaves=6)})


any_batch = st.one_of([batches(samples) for samples in (1, 2, 3, 7)])


def assert_same(one, other):
    assert type(one) is type(other)
    parts, others = children(one), children(other)
    if parts is None:
        assert np.array_equal(one, other)
        return
    assert list(parts) == list(others)
    for key in parts:
        assert_same(parts[key], others[key])


@seeded
@given(any_batch, st.integers(1, 9))
def test_gather_undoes_scatter_and_the_input_stays_as_it_was(batch, devices):
    before = copy.deepcopy(batch)
    shards = scatter(batch, ["cpu"] * devices)
    sizes = [len(shard["labels"]) for shard in shards]
    assert sizes == shard_sizes(len(batch["labels"]), devices) and min(sizes) >= max(1, max(sizes) - 1)
    assert_same(gather(shards, "cpu"), before)
    assert_same(batch, before)


@seeded
@given(any_batch)
def test_a_tree_survives_moving_and_the_wire(batch):
    assert_same(move(batch, "cpu"), batch)
    assert_same(all_gather(batch)[0], batch)


def test_move_reaches_every_tensor_and_leaves_the_original():
    class Custom:
        def to(self, device):
            self.values = self.values.to(device)

    custom = Custom()
    custom.values = torch.ones(1)
    encoding = BatchEncoding({"input_ids": torch.ones(1)})
    moved = move({"encoding": encoding, "output": BaseModelOutput(torch.ones(1)), "custom": custom}, "meta")
    assert moved["encoding"].input_ids.is_meta and moved["output"].last_hidden_state.is_meta
    assert moved["output"][0].is_meta and moved["custom"].values.is_meta
    assert encoding.input_ids.is_cpu and custom.values.is_cpu


def test_a_fast_tokenizers_encodings_follow_their_samples():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    for options in ({}, {"return_tensors": "pt"}):
        shards = scatter(tokenizer(["a a", "b b", "c c"], **options), ["cpu"] * 2)
        assert [shard.tokens(0) for shard in shards] == [["a", "a"], ["c", "c"]]
        assert gather(shards, "cpu").tokens(2) == ["c", "c"]


@pytest.mark.parametrize(
    ("batch", "first_shard"),
    [
        ([torch.ones(2, 3), torch.ones(2)], [torch.ones(1, 3), torch.ones(1)]),
        ([[torch.ones(3, 1), torch.ones(4, 1)], [{"id": 0}, {"id": 1}]], [[torch.ones(3, 1)], [{"id": 0}]]),
        (
            ([torch.ones(3, 8)] * 3, [{"boxes": torch.ones(count, 4)} for count in (1, 1, 2)]),
            ([torch.ones(3, 8)] * 2, [{"boxes": torch.ones(1, 4)}] * 2),
        ),
        (PerSample([torch.ones(2), torch.zeros(2)]), PerSample([torch.ones(2)])),
        ((torch.ones(2), (3, 224, 224), ("a", "b"), 0.5), (torch.ones(1), (3, 224, 224), ("a",), 0.5)),
        ((torch.ones(1, 5), torch.tensor(3), torch.ones(2)), (torch.ones(1, 5), torch.tensor(3), torch.ones(1))),
    ],
)
def test_structure_is_told_from_samples(batch, first_shard):
    assert_same(scatter(batch, ["cpu"] * 2)[0], first_shard)


def test_scalars_of_replicas_become_vectors():
    joined = gather([{"loss": torch.tensor(1.0), "seen": 3, "np": np.float32(2)}] * 2, "cpu")
    assert_same(joined, {"loss": torch.ones(2), "seen": torch.tensor([3, 3]), "np": np.full(2, 2, np.float32)})


@pytest.mark.parametrize(
    ("action", "error", "says"),
    [
        (lambda: scatter({"x": torch.ones(4), "w": torch.ones(3)}, ["cpu"]), ValueError, r"batch\['w'\] has 3"),
        (lambda: scatter(torch.ones(1), []), ValueError, "at least one device"),
        (lambda: gather([{"a": torch.ones(1, 2)}, {"a": torch.ones(1, 3)}], "cpu"), ValueError, r"output\['a'\]"),
        (lambda: gather([{"a": 1}, {"b": 1}], "cpu"), ValueError, "different entries"),
        (lambda: all_gather({"file": object()}), SyncError, r"tree\['file'\] is a object"),
        (lambda: aggregate([1, 2], [1]), ValueError, "2 values and 1 weights"),
        (lambda: aggregate([1], [-1]), ValueError, "not negative"),
        (lambda: aggregate([], []), ValueError, "no value"),
        (lambda: aggregate([torch.tensor(2**62)] * 2, op="sum"), ValueError, "does not fit int64: pass Python ints"),
        (lambda: aggregate([np.uint64(2**63), np.uint64(1)], op="max"), ValueError, "does not fit int64"),
        (lambda: aggregate([1], op="median"), ValueError, "none of mean"),
    ],
)
def test_bad_input_is_named(action, error, says):
    with pytest.raises(error, match=says):
        action()


@seeded
@given(st.lists(st.integers(0, 5), min_size=1).filter(any), st.sampled_from(["mean", "sum", "min", "max"]))
def test_aggregate_gives_the_single_process_value(sizes, op):
    data = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0))
    values = [getattr(shard, op)() if len(shard) else torch.nan for shard in data.split(sizes)]
    mixed = [kind(value) for kind, value in zip(itertools.cycle([torch.as_tensor, float]), values)]
    assert float(aggregate([{"x": value} for value in mixed], sizes, op)["x"]) == pytest.approx(
        getattr(data, op)().item(), abs=1e-5
    )


def test_values_of_different_types_are_not_rounded_to_the_narrowest():
    assert aggregate([torch.tensor(1.0).half(), torch.tensor(100_001)], op="sum") == 100_002
    assert aggregate([np.uint16(65_535), np.int8(1)], op="sum") == 65_536
    assert aggregate([2**70, 0.0]) == 2.0**69
    assert gather([2**70, 1], "cpu") == [2**70, 1]


def test_data_parallel_gives_the_single_gpu_outputs_and_gradients(tmp_path):
    body = """
        from transformers import BatchEncoding
        from transformers.modeling_outputs import SequenceClassifierOutput
        from devcheck.reference import DataParallel, aggregate, shard_sizes
        class Model(nn.Linear):
            def forward(self, batch, names, scale=1.0):
                logits = super().forward(batch["x"]) * scale
                assert len(names) == len(logits)
                output = SequenceClassifierOutput(logits.square().mean(), logits)
                return output, logits.cpu(), [name * 2 for name in names]
        model = Model(2, 1).cuda()
        for samples in range(1, 8):
            batch, names = BatchEncoding({"x": torch.randn(samples, 2)}), list("abcdefg"[:samples])
            output, on_cpu, doubled = DataParallel(model)(batch, names=names, scale=2.0)
            assert batch["x"].is_cpu
            expected, _, expected_names = model(batch.to("cuda"), names, 2.0)
            loss = aggregate(output.loss, shard_sizes(samples, 3))
            torch.testing.assert_close((loss, output.logits, on_cpu), (expected.loss, expected.logits, expected.logits))
            torch.testing.assert_close(*(torch.autograd.grad(each, model.weight) for each in (loss, expected.loss)))
            assert doubled == expected_names
    """
    program = Program(body, ranks=3, gpus=True, one_process=True)
    check(program, *run_table({"program": program}, tmp_path)["program"])
