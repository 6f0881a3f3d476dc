"""A `torch.compile` backend that rewrites each graph before running it eagerly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from rewritelang.backends.fx.backend import FxBackend
from rewritelang.backends.fx.io.source import Source


def compile_backend(rewrite: Callable[[FxBackend], object]) -> Callable[..., Any]:
    """Rewrites the forward and the backward graph after differentiation.

    So gradients are those of the model as written, even where a rule's two sides agree in value
    but not in derivative. Parameters are inputs of these graphs, and are never folded.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def compile_graph(module: fx.GraphModule, _: Any) -> Any:
        with unset_fake_temporarily():
            # The backward graph views what the forward one saved, so their strides have to stay.
            backend = FxBackend(
                Source(module, "functional", differentiable=False, keeps_strides=True)
            )
            rewrite(backend)
            return make_boxed_func(backend.export().forward)

    return aot_autograd(fw_compiler=compile_graph, bw_compiler=compile_graph)
