"""`torch.cuda` and NCCL, served by the CPU and by gloo."""
