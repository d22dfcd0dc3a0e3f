"""Mean average precision, where rank 0 gets one query more than the others. Run it with `torchrun`."""

import torch
import torch.distributed as dist
from torchmetrics.retrieval import RetrievalMAP

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
QUERIES = 841  # one more than splits evenly over 1 to 8 ranks
scores, relevant = torch.rand(QUERIES, 5), torch.rand(QUERIES, 5) < 0.4

precision = RetrievalMAP()
for batch in torch.arange(QUERIES)[rank::ranks].split(840 // ranks):  # 2 updates on rank 0, and 1 on the others
    precision.update(scores[batch], relevant[batch], indexes=batch[:, None].expand(-1, 5))
print("result:", precision.compute().item())
dist.destroy_process_group()
