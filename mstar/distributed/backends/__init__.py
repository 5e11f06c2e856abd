"""Moving tensors: collectives on torch.distributed or on shared memory, behind `base.Backend`."""
