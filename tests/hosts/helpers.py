"""Inductor as far as it goes without C++."""

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.decomposition import decompositions
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V


def inductor_without_kernels(graphs):
    """A backend that runs all of Inductor's graph passes, and then the graphs, which it lists."""

    def run_passes(module, inputs, is_inference=False, **_):
        view_to_reshape(module)
        with torch.no_grad(), V.set_fake_mode(compile_fx.fake_tensor_prop(module, inputs)):
            compile_fx._recursive_post_grad_passes(module, is_inference)
        for node in module.graph.nodes:
            if isinstance(node.target, torch._ops.OpOverload):
                assert "val" in node.meta or not node.users, node
                assert node.target in lowerings or node.target not in decompositions, node
        graphs.append(module)
        module.recompile()
        return make_boxed_func(module.forward)

    return lambda module, inputs: compile_fx.compile_fx(module, inputs, inner_compile=run_passes)
