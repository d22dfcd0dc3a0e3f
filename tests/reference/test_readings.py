"""A batch is built from the numbers of its samples, so the right shards and the right join are known."""

import contextlib

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from programs import Program, check, run_table
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput

from devcheck.reference import Fields, PerSample, gather, scatter, shard_sizes
from devcheck.reference.trees import children

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)


def rows(ids, *shape, dtype=torch.float32):
    return torch.tensor(ids, dtype=dtype).view(-1, *[1] * len(shape)).expand(-1, *shape)


def filled(number, *shape):
    return torch.full(shape, float(number))


SAMPLES = {
    "image": lambda n: filled(n, 3, 4, 4),
    "image of its own size": lambda n: filled(n, 3, 4 + n, 5 + n),
    "grey image": lambda n: filled(n, 1, 4 + n, 4),
    "stereo sound": lambda n: filled(n, 2, 5 + n),
    "clip": lambda n: filled(n, 4, 3, 2, 2),
    "boxes": lambda n: filled(n, n % 3, 4),
    "queries": lambda n: {"boxes": filled(n, 9, 4), "scores": filled(n, 9)},
    "two boxes": lambda n: {"boxes": filled(n, 2, 4)},
    "image and label": lambda n: (filled(n, 3, 4, 4), n),
    "id": lambda n: 10 + n,
    "name": lambda n: f"sample {n}",
    "tokens": lambda n: [n, n + 1, n + 2],
}
FIELDS = {
    "x, y": lambda ids: [rows(ids, 3, 4, 4), rows(ids, dtype=torch.int64)],
    "x, column": lambda ids: [rows(ids, 5), rows(ids, 1)],
    "x, y, names": lambda ids: [rows(ids, 5), rows(ids), tuple(map(str, ids))],
    "two views": lambda ids: [rows(ids, 3, 4, 4), rows(ids, 3, 4, 4) + 1],
    "source, target": lambda ids: [rows(ids, 5, 2), rows(ids, 6, 2)],
    "layers": lambda ids: [rows(ids, 5, 2) + layer for layer in range(4)],
}
PLACES = {
    "alone": lambda part, ids: part,
    "in a dict": lambda part, ids: {"part": part},
    "beside a tensor": lambda part, ids: {"x": rows(ids, 2), "part": part},
    "beside names": lambda part, ids: {"part": part, "names": list(map(str, ids))},
    "in a pair": lambda part, ids: (part, rows(ids, dtype=torch.int32)),
}


def plain(node):
    if isinstance(node, torch.Tensor):
        return node.shape, node.tolist()
    parts = children(node)
    return node if parts is None else (type(node), [(key, plain(part)) for key, part in parts.items()])


def maker(content, kind, place):
    def make(ids):
        part = [SAMPLES[content](n) for n in ids] if content in SAMPLES else FIELDS[content](ids)
        return PLACES[place](kind(part), ids)

    return make


def shards_of(make, samples, devices):
    return [make(ids.tolist()) for ids in torch.arange(samples).split(shard_sizes(samples, devices))]


@contextlib.contextmanager
def or_names_the_remedy():
    try:
        yield
    except ValueError as error:
        assert "PerSample" in str(error)


def is_fields_by_convention(content, kind):
    """A tuple of nothing but tensors reads as `(x, y)` does, unless it is long or holds RGB images."""
    return kind is tuple and content in ("image", "stereo sound", "clip", "two boxes", "queries", "boxes")


contents, places = st.sampled_from([*SAMPLES, *FIELDS]), st.sampled_from(list(PLACES))
sample_counts, device_counts = st.integers(1, 8), st.integers(2, 4)


@seeded
@given(contents, st.sampled_from([list, tuple]), places, sample_counts, device_counts)
def test_scatter_is_right_or_names_the_remedy(content, kind, place, samples, devices):
    assume(samples > 3 or content == "image" or not is_fields_by_convention(content, kind))
    make = maker(content, kind, place)
    with or_names_the_remedy():
        shards = scatter(make(list(range(samples))), ["cpu"] * devices)
        assert plain(shards) == plain(shards_of(make, samples, devices if len(shards) > 1 else 1))


@seeded
@given(contents, st.sampled_from([list, tuple]), places, sample_counts, device_counts, st.booleans())
def test_gather_is_right_or_names_the_remedy(content, kind, place, samples, devices, with_sizes):
    assume(kind is list or content in FIELDS or (with_sizes and not is_fields_by_convention(content, kind)))
    make, sizes = maker(content, kind, place), shard_sizes(samples, devices) if with_sizes else None
    with or_names_the_remedy():
        assert plain(gather(shards_of(make, samples, devices), "cpu", sizes=sizes)) == plain(make(list(range(samples))))


@seeded
@given(contents, places, sample_counts, device_counts)
def test_the_remedies_always_work(content, place, samples, devices):
    make = maker(content, PerSample if content in SAMPLES else Fields, place)
    batch = make(list(range(samples)))
    shards = scatter(batch, ["cpu"] * devices)
    assert plain(shards) == plain(shards_of(make, samples, devices))
    assert plain(gather(shards, "cpu")) == plain(batch)


@pytest.mark.parametrize(
    "make",
    [
        *(maker(content, list, "alone") for content in ("x, y", "x, column", "x, y, names", "name")),
        maker("two views", tuple, "alone"),
        maker("queries", list, "beside a tensor"),
        lambda ids: (rows(ids, 7), rows(ids, 5, 2)),
        lambda ids: (rows(ids, 7), rows(ids, 9)),
        lambda ids: [{"x": rows(ids, 2)}, rows(ids)],
        lambda ids: BatchEncoding({"input_ids": [[n, n] for n in ids], "attention_mask": [[1, 1] for _ in ids]}),
        lambda ids: BaseModelOutput(rows(ids, 5, 2), (rows(ids, 5, 2),) * 3, (rows(ids, 2, 5, 5),) * 2),
    ],
)
def test_common_batches_need_no_wrapper_at_any_size(make):
    for samples in range(1, 9):
        batch = make(list(range(samples)))
        for devices in (2, 3):
            shards = scatter(batch, ["cpu"] * devices)
            assert plain(shards) == plain(shards_of(make, samples, devices))
            assert plain(gather(shards, "cpu")) == plain(batch)


@pytest.mark.parametrize(
    "make",
    [
        maker("image of its own size", list, "alone"),
        maker("image of its own size", tuple, "alone"),
        maker("image", list, "beside names"),
        maker("id", tuple, "beside a tensor"),
    ],
)
def test_four_samples_or_more_are_told_from_fields(make):
    for samples in range(4, 8):
        assert plain(scatter(make(list(range(samples))), ["cpu"] * 2)) == plain(shards_of(make, samples, 2))


def test_a_setting_as_long_as_the_batch_is_refused_until_it_is_wrapped():
    with pytest.raises(ValueError, match=r"batch\['size'\] can be read in two ways.*PerSample.*Fields"):
        scatter({"x": torch.ones(2), "size": (224, 224)}, ["cpu"] * 2)
    assert scatter({"x": torch.ones(2), "size": Fields((224, 224))}, ["cpu"] * 2)[1]["size"] == [224, 224]


def test_data_parallel_joins_per_image_outputs(tmp_path):
    body = """
        from devcheck.reference import DataParallel, PerSample
        class Detector(nn.Module):
            def forward(self, images, ids=None):
                return [{"boxes": image.mean().expand(100, 4)} for image in images], ids
        for samples in range(1, 8):
            images = [torch.full((3, 4 + n, 5), float(n)).cuda() for n in range(samples)]
            ids = tuple(range(samples)) if samples > 3 else None
            for batch in (images if ids else PerSample(images), torch.randn(samples, 3, 2, 2).cuda()):
                torch.testing.assert_close(DataParallel(Detector())(batch, ids), Detector()(batch, ids))
    """
    program = Program(body, ranks=2, gpus=True, one_process=True)
    check(program, *run_table({"program": program}, tmp_path)["program"])
