"""The mean area of detected boxes, where the last rank's images hold none. Run it with `torchrun`."""

import torch
import torch.distributed as dist
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class MeanBoxArea(Metric):
    full_state_update = False

    def __init__(self, **settings):
        super().__init__(**settings)
        self.add_state("boxes", default=[], dist_reduce_fx="cat")

    def update(self, detections):
        self.boxes.append(torch.tensor(detections).reshape(-1, 4))

    def compute(self):
        boxes = dim_zero_cat(self.boxes)
        return (boxes[:, 2:] - boxes[:, :2]).prod(1).mean()


dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

# Seven images with a box each, and one with none.
images = [[[0.0, 0.0, 2.0 + number, 3.0]] for number in range(7)]
shards = [images[start :: ranks - 1] for start in range(ranks - 1)] + [[[]]] if ranks > 1 else [[*images, []]]

area = MeanBoxArea(dist_sync_on_step=False)
detections = [box for image in shards[rank] for box in image]
area.update(detections)
print("result:", area.compute().item())
dist.destroy_process_group()
