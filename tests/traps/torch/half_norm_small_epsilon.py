"""The channels' variance is 0, so all rests on an epsilon that float16 rounds to another number."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2, bias=False)
        self.norm = torch.nn.BatchNorm1d(2, eps=2.0**-24 * (16 / 13) ** 2)
        self.linear.weight.data = torch.eye(2) / 1024
        self.norm.running_var.zero_()
        self.half().eval()

    def forward(self, x):
        return self.norm(self.linear(x))


def inputs(n: int) -> tuple:
    return (torch.randint(-8, 8, (n, 2)).half(),)
