"""`MAP` where the last rank's image has no detections, in torchmetrics 0.6 and 0.7."""

import importlib.machinery
import sys
import types

import torch
import torch.distributed as dist


# What these releases need in order to import today: the box helpers of torchvision, which has no build for every torch.
def box_area(boxes):
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def box_convert(boxes, in_fmt, out_fmt):
    return boxes if in_fmt == out_fmt else torch.cat([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], -1)


def box_iou(ours, theirs):
    sides = torch.minimum(ours[:, None, 2:], theirs[:, 2:]) - torch.maximum(ours[:, None, :2], theirs[:, :2])
    shared = sides.clamp(min=0).prod(2)
    return shared / (box_area(ours)[:, None] + box_area(theirs) - shared)


ops = types.ModuleType("torchvision.ops")
vars(ops).update(box_area=box_area, box_convert=box_convert, box_iou=box_iou)
vision = types.ModuleType("torchvision")
vars(vision).update(ops=ops, __version__="0.11.0", __spec__=importlib.machinery.ModuleSpec("torchvision", None))
sys.modules.update({"torchvision": vision, "torchvision.ops": ops})

from torchmetrics.detection.map import MAP

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

truth = {"boxes": torch.tensor([[214.0, 41.0, 562.0, 285.0]]), "labels": torch.tensor([0])}
found = {
    "boxes": torch.tensor([[258.0, 41.0, 606.0, 285.0]]),
    "scores": torch.tensor([0.5]),
    "labels": torch.tensor([0]),
}
nothing = {"boxes": torch.tensor([]), "scores": torch.tensor([]), "labels": torch.tensor([], dtype=torch.long)}

metric = MAP()
for predictions in [found, nothing][rank::ranks] if ranks <= 2 else [[found, nothing][rank % 2]]:
    metric.update([predictions], [truth])
print("result:", metric.compute()["map"].item())
dist.destroy_process_group()
