"""PyTorch's all-reduce over NCCL, with one rank on each simulated host. All ranks share the first GPU."""

import os

import torch
import torch.distributed

rank, ranks = int(os.environ["ANYVERBS_HOST"]), int(os.environ["ANYVERBS_HOSTS"])
gpu = torch.device("cuda:0")
torch.distributed.init_process_group("nccl", "tcp://127.0.0.1:29511", rank=rank, world_size=ranks, device_id=gpu)
for count in 1, 1000, 1 << 18, 1 << 22:
    base = torch.arange(count, device=gpu, dtype=torch.float32) % 1000
    values = base + rank
    torch.distributed.all_reduce(values)
    if not torch.equal(values, ranks * base + sum(range(ranks))):
        raise SystemExit(f"the sum of {count} values is wrong")
print("all sums are correct")
torch.distributed.destroy_process_group()
