"""Containers with attributes of their own, within one process. `on_ranks.py` sends them across ranks."""

import collections
import dataclasses
import functools

import pytest
import torch

from devcheck.reference import SyncError, aggregate, all_gather, gather, move, register, scatter

TWO = ["cpu"] * 2


@dataclasses.dataclass
class Counted:
    x: torch.Tensor

    def __post_init__(self):
        self.n, self.center = len(self.x), self.x.mean(0)

    @functools.cached_property
    def total(self):
        return self.x.sum()


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor
    n: int = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "n", len(self.x))


class Sized(dict):
    def __init__(self, *items):
        super().__init__(*items)
        self.n = len(self["x"]) if self else 0


class Tagged(list):
    def __init__(self, tag, entries):
        super().__init__(entries)
        self.tag = tag


@pytest.mark.parametrize("make", [Counted, Slotted, lambda x: Sized({"x": x})])
def test_what_the_class_works_out_is_worked_out_again(make):
    shards = scatter(make(torch.ones(5, 3)), TWO)
    assert [shard.n for shard in shards] == [3, 2] and gather(shards, "cpu").n == 5


def test_derived_values_follow_the_parts():
    batch = Counted(torch.arange(4.0))
    assert batch.total == 6 and [shard.total for shard in scatter(batch, TWO)] == [1, 5]
    assert aggregate([batch, batch], op="sum").center == 3 and move(batch, "meta").center.is_meta


def test_attributes_set_from_outside_are_split_kept_or_refused():
    batch = Tagged("train", [torch.ones(4, 2), torch.ones(4)])
    batch.ids = torch.arange(4)
    shards = scatter(batch, TWO)
    assert (shards[1].tag, shards[1].ids.tolist()) == ("train", [2, 3]) and gather(shards, "cpu").ids.equal(batch.ids)
    shards[1].tag = "test"
    with pytest.raises(ValueError, match="output.tag differs.*register"):
        gather(shards, "cpu")


def test_a_post_init_that_cannot_be_repeated_is_refused_until_registered():
    @dataclasses.dataclass
    class Scaled:
        x: torch.Tensor

        def __post_init__(self):
            self.peak = self.x.div_(2).max()

    batch = Scaled(torch.arange(4.0))
    with pytest.raises(ValueError, match="batch.peak.*register"):
        scatter(batch, TWO)
    assert batch.x.max() == 1.5
    register(Scaled, lambda scaled: {"x": scaled.x}, lambda parts: Scaled(parts["x"] * 2))
    assert [shard.peak for shard in scatter(batch, TWO)] == [0.5, 1.5]


def test_a_late_field_that_may_be_a_counter_is_refused():
    with pytest.raises(ValueError, match="values.n may be reduced"):
        aggregate([Slotted(torch.ones(2))] * 2, op="sum")


def test_an_attribute_that_cannot_be_sent_is_refused():
    with pytest.raises(SyncError, match="tree.tag cannot be sent: `register` Tagged"):
        all_gather(Tagged(object(), []))


def test_a_bounded_deque_keeps_its_bound_and_loses_nothing():
    assert move(collections.deque([1], 3), "cpu").maxlen == 3
    assert list(gather([collections.deque("ab", 2), collections.deque("cd", 2)], "cpu")) == list("abcd")
