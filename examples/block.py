"""The tutorial's model. `block.onnxtxt` is the same in ONNX."""

import torch


class RMSNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, 1.0, 1.5, 2.0]))

    def forward(self, x):
        variance = x.pow(2).mean(-1, keepdim=True)
        return self.weight * (x * torch.rsqrt(variance + 1e-5))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = RMSNorm()

    def forward(self, x):
        return x + self.norm(x).tanh()


def build():
    return Block().eval(), (torch.ones(3, 4),), [{0: torch.export.Dim("batch")}]
