"""An operator of the user's, and a rule that writes it."""

import torch

RULE = """
rule own_gate(x: float, y: float):
    silu(x) * y | x * sigmoid(x) * y | x / (exp(-x) + 1) * y -> call("hosted.gate", x, y)
    where x.shape == y.shape
    assume rounding
"""


@torch.library.custom_op("hosted::gate", mutates_args=())
def gate(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (torch.nn.functional.silu(x) * y).contiguous()


def _backward(context, gradient):
    x, y = context.saved_tensors
    return torch.ops.aten.silu_backward(gradient * y, x), gradient * torch.nn.functional.silu(x)


gate.register_fake(lambda x, y: x.new_empty(x.shape))
gate.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
