"""Trains with Gaia's backend under DistributedDataParallel, in two processes, and compares with eager mode in one."""

import copy
import tempfile
from pathlib import Path

import torch
from torch import distributed, nn

import gaia.torch

PROCESSES = 2


class Network(nn.Module):
    """Under DistributedDataParallel, PyTorch compiles only your own `forward`: a bare `nn.Sequential` stays eager."""

    def __init__(self):
        super().__init__()
        self.hidden, self.output = nn.Linear(16, 32), nn.Linear(32, 1)

    def forward(self, x):
        return self.output(nn.functional.gelu(self.hidden(x)))


def train(model, x, y):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def work(rank, rendezvous):
    distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=PROCESSES)
    torch.manual_seed(0)
    model = Network()
    alone, x = copy.deepcopy(model), torch.randn(64, 16)
    y = x[:, :2].prod(1, keepdim=True)

    parallel = nn.parallel.DistributedDataParallel(model)
    compiled = torch.compile(parallel, backend=gaia.torch.backend, options={"strict": True})
    with gaia.torch.recording() as reports:
        losses = train(compiled, x.chunk(PROCESSES)[rank], y.chunk(PROCESSES)[rank])
    distributed.destroy_process_group()

    # The mean of the shards' gradients is the gradient of the whole batch.
    train(alone, x, y)
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    print(f"rank {rank}: {len(reports)} graphs compiled, loss {losses[0]:.3f} to {losses[-1]:.3f}, weights match eager")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (Path(folder, "rendezvous").as_uri(),), nprocs=PROCESSES)
