"""The ranks of a tensor-parallel server, on torch.distributed."""
