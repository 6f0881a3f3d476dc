"""Rules in Inductor's hooks, and ahead of a backend. No test here needs a C++ compiler."""

import copy

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import fresh_cache
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import rewritelang
from tests.fx_backend.helpers import calls
from tests.hosts import kernel
from tests.hosts.helpers import inductor_without_kernels

HOOKS = (
    "pre_grad_custom_pass", "joint_custom_pre_pass", "joint_custom_post_pass",
    "post_grad_custom_pre_pass", "post_grad_custom_post_pass",
)  # fmt: skip
STAGES = HOOKS[::2]
NEGATION = "rule double_negation(x: float):\n    -(-x) -> x\n"
STD = rewritelang.load("std")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with config.patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        yield


def observed(function, *inputs):
    """The outputs, and the gradients of the inputs that require one."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    outputs = torch.utils._pytree.tree_leaves(function(*inputs))
    if tracked := [y for y in outputs if y.requires_grad]:
        sum((y * torch.linspace(-1, 2, y.numel()).view(y.shape)).sum() for y in tracked).backward()
    return outputs, [x.grad for x in inputs], inputs


def compiled_like_eager(hook, rules, function, *cases, dynamic=False):
    """How often each rule fired, and the graphs that Inductor would lower."""
    rewriting = (rewritelang.parse(rules) if isinstance(rules, str) else rules).inductor_pass()
    graphs = []
    backend = inductor_without_kernels(graphs)
    with config.patch({hook: rewriting}):
        compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
        for inputs in cases:
            got, want = observed(compiled, *inputs), observed(function, *inputs)
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    return rewriting.counts, graphs


def block(x, w):
    """A norm, an attention with a folded mask, and a gate."""
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w[0]
    q = (x @ w).view(x.shape[0], 4, 2, 4).transpose(1, 2).transpose(2, 3).transpose(2, 3)
    mask = torch.where(torch.arange(4)[:, None] >= torch.arange(4), 0.0, -20.0)
    y = (q @ q.transpose(2, 3) * 0.5 + mask).softmax(-1) @ q
    return (y * torch.sigmoid(y)).transpose(1, 2).reshape(x.shape) * 1


@pytest.mark.parametrize("hook", HOOKS)
def test_the_library_gives_eager_outputs_at_each_hook(hook):
    counts, _ = compiled_like_eager(hook, STD, block, (torch.randn(3, 4, 8), torch.randn(8, 8)))
    assert counts["fuse_rms_norm"] == 1


@pytest.mark.parametrize("hook", STAGES)
def test_training_gives_eager_gradients_at_every_size(hook):
    def function(x, w):
        y = x.neg().neg().reshape(-1).reshape(-1, 2, 2).reshape(-1, 4) @ w
        return y * torch.sigmoid(y) * torch.arange(4.0)

    w = torch.randn(4, 4, requires_grad=True)
    cases = [(torch.randn(size, 4, requires_grad=True), w) for size in (3, 5)]
    counts, graphs = compiled_like_eager(hook, STD, function, *cases, dynamic=True)
    assert counts["merge_reshapes"] and counts["double_negation"]
    assert len(graphs) == 2  # forward and backward, once for both sizes


@pytest.mark.parametrize("hook", STAGES)
def test_a_rule_writes_a_custom_operator(hook):
    inputs = torch.randn(4, 3).t(), torch.randn(3, 4)
    counts, graphs = compiled_like_eager(hook, kernel.RULE, lambda x, y: F.silu(x) * y, inputs)
    assert counts == {"own_gate": 1}
    assert calls(graphs[0]).count("gate") == 1


@pytest.mark.parametrize("hook", STAGES)
def test_static_sizes_are_known_and_dynamic_ones_are_not(hook):
    rule = NEGATION + "    where x.shape[0] == 3\n"
    x = torch.randn(3, 2)
    assert compiled_like_eager(hook, rule, lambda x: x.neg().neg().sin(), [x])[0]
    torch._dynamo.reset()
    assert not compiled_like_eager(hook, rule, lambda x: x.neg().neg().sin(), [x], dynamic=True)[0]


@pytest.mark.parametrize("hook", STAGES)
def test_constants_are_folded_without_a_real_tensor_among_the_fakes(hook):
    rule = """
rule merge_scales(x: float, a: const, b: const):
    (x * a) * b -> x * (a * b)
    assume rounding
"""

    def function(x):
        return x * torch.arange(3.0) * torch.full((3,), 2.0) + torch.tensor([1.0, 2.0, 4.0])

    assert compiled_like_eager(hook, rule, function, [torch.randn(2, 3)])[0]


def test_an_operator_that_inductor_has_decomposed_is_written_decomposed():
    rule = """
rule as_softmax(x: f32[N, K]):
    exp(x) / sum(exp(x), [1], True) -> softmax(x, 1) + gelu(x) * 0 + rms_norm(x, eps=0.5) * 0
    assume trusted
"""

    def function(x):
        return x.exp() / x.exp().sum(1, keepdim=True)

    cases = [torch.randn(2, 3)], [torch.randn(4, 5)]
    counts, graphs = compiled_like_eager(HOOKS[-1], rule, function, *cases, dynamic=True)
    assert counts == {"as_softmax": 1}
    assert len(graphs) == 1
    assert {"amax", "erf", "rsqrt"} <= set(calls(graphs[0]))


def test_inductors_own_cast_is_a_cast():
    rule = "rule round_trip(x: f16):\n    cast(cast(x, f64), f16) -> x\n"
    counts, _ = compiled_like_eager(
        HOOKS[1], rule, lambda x: x.double().half().flip(0), [torch.randn(3).half()]
    )
    assert counts == {"round_trip": 1}


@pytest.mark.parametrize("hook", STAGES)
def test_mutation_and_control_flow_stay_right(hook):
    def function(x, state):
        before = state.sin().neg().neg()
        state.add_(x)
        y = torch.cond(x.sum() > 0, lambda x: x.neg().neg(), lambda x: x.neg().neg().cos(), (x,))
        return before, y, x.neg().neg()

    cases = [(sign * torch.rand(3), torch.randn(3)) for sign in (1, -1)]
    counts, _ = compiled_like_eager(hook, NEGATION, function, *cases)
    assert counts["double_negation"] >= 3


def test_the_forward_pass_never_comes_to_need_a_gradient():
    rule = """
rule stack_products(a: float[M, K], b: float[M, K], w: float[K, N]):
    a @ w, b @ w -> split(concat([a, b], 0) @ w, [M, M], 0)
    assume rounding
"""

    def joint(primals_1, primals_2, tangents_1):
        first = tangents_1 @ primals_2
        return primals_1 @ primals_2, first

    for name, fires in (("tangents_1", False), ("primals_3", True)):
        graph = make_fx(joint, tracing_mode="fake")(*torch.randn(3, 4, 4)).graph
        graph.find_nodes(op="placeholder")[2].name = name
        rewriting = rewritelang.parse(rule).inductor_pass()
        rewriting(graph)
        assert bool(rewriting.counts) == fires


def test_nodes_that_stay_are_the_same_and_views_have_their_bases_memory():
    module = make_fx(lambda x: x.sin().neg().neg().t().cos(), tracing_mode="fake")(
        torch.randn(2, 3)
    )
    before = list(module.graph.nodes)
    rewritelang.parse(NEGATION).inductor_pass()(module.graph)
    _, sine, view, *_ = after = list(module.graph.nodes)
    assert after == before[:2] + before[4:]
    assert torch._C._is_alias_of(sine.meta["val"], view.meta["val"])


def test_a_new_node_is_not_taken_for_an_old_one_of_its_name():
    module = make_fx(lambda x: x.sum(0).unsqueeze(0).sin(), tracing_mode="fake")(torch.ones(2, 3))
    STD.inductor_pass()(module.graph)  # FX renames each `sum` to `sum_1`
    module.recompile()
    assert calls(module) == ["sum", "sin"]
    assert module(torch.ones(2, 3)).shape == (1, 3)


def test_an_attribute_is_no_constant_since_the_compiler_may_swap_it():
    weight = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    module = make_fx(lambda x: (x * weight).sin())(torch.randn(3))
    rewriting = STD.inductor_pass()
    rewriting(module.graph)
    assert not rewriting.counts


def test_autocast_does_not_recast_a_replacement():
    rule = """
rule outer_product(a: f32[M, 1], b: f32[1, N]):
    a * b -> a @ b
    assume rounding
"""
    inputs = torch.randn(3, 1), torch.randn(1, 4)
    with torch.autocast("cpu"):
        assert not compiled_like_eager(HOOKS[0], rule, lambda a, b: a * b, inputs)[0]
        torch._dynamo.reset()
        assert compiled_like_eager(HOOKS[1], rule, lambda a, b: a * b, inputs)[0]


def test_the_cache_key_follows_the_text_its_imports_and_the_selection(tmp_path):
    def key(pattern="-(-x)", **options):
        (tmp_path / "patterns.rw").write_text(f"pattern same(x) = {pattern}\n")
        (tmp_path / "rules.rw").write_text(
            'from "patterns.rw" import same\n\nrule drop(x: float):\n    same(x) -> x\n'
        )
        return rewritelang.load(tmp_path / "rules.rw").inductor_pass(**options).uuid()

    assert key() == key()
    others = key("x * 1"), key(allow_quantization_noise=True), STD.inductor_pass().uuid()
    assert len({key(), *others, STD.ignore("times_one").inductor_pass().uuid()}) == 5
    rewriting = STD.inductor_pass()
    assert copy.deepcopy(rewriting) is rewriting


def test_inductor_itself_compiles_and_caches_by_the_rules():
    """Products are library calls, so no kernel is generated."""
    a, b = torch.randn(2, 4, 4)

    def compiled(replacement, as_backend=False):
        torch._dynamo.reset()
        rule = f"rule swap(a: float, b: float):\n    -(a @ b) -> {replacement}\n    assume trusted"
        rules = rewritelang.parse(rule)
        how = {"options": {"post_grad_custom_pre_pass": rules.inductor_pass()}}
        if as_backend:
            how = {"backend": rules.backend("inductor"), "options": {"epilogue_fusion": False}}
        return torch.compile(lambda a, b: -(a @ b), **how)(a, b)

    with fresh_cache():
        counters.clear()
        for as_backend in (False, True):
            torch.testing.assert_close(compiled("b @ a", as_backend), b @ a)
            torch.testing.assert_close(compiled("a @ a", as_backend), a @ a)
        hits = counters["inductor"]["fxgraph_cache_hit"]
        torch.testing.assert_close(compiled("b @ a"), b @ a)
        assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1


@pytest.mark.parametrize("compiler", ["aot_eager", aot_eager])
def test_a_backend_rewrites_and_then_compiles(compiler):
    backend = (STD + rewritelang.parse(kernel.RULE)).backend(compiler)

    def function(x, w):
        return torch.utils.checkpoint.checkpoint(
            lambda y: F.silu(y) * y, block(x, w), use_reentrant=False
        )

    inputs = torch.randn(3, 4, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    got = observed(torch.compile(function, backend=backend, fullgraph=True), *inputs)
    torch.testing.assert_close(got, observed(function, *inputs), rtol=1e-4, atol=1e-4)
    assert backend.counts["own_gate"] == 1


def test_a_symbolic_argument_that_aten_lacks_is_not_lost():
    embedding, ids = torch.nn.Embedding(5, 3), torch.tensor([1, 2])  # its `norm_type` is a float
    backend = rewritelang.parse(NEGATION).backend("eager")
    compiled = torch.compile(lambda ids: embedding(ids).neg().neg(), backend=backend, dynamic=True)
    torch.testing.assert_close(compiled(ids), embedding(ids))
    assert backend.counts


def test_an_unknown_backend_is_refused_at_once():
    with pytest.raises(rewritelang.InputError, match="no backend 'inducter'; did you mean 'induc"):
        STD.backend("inducter")


def test_the_result_of_apply_is_fit_for_aot_autograd():
    counts = {}

    def backend(module, inputs):
        result = STD.apply(module)
        counts.update(result.counts)
        return aot_eager(result.model, inputs)

    inputs = torch.randn(3, 4, 8), torch.randn(8, 8)
    torch.testing.assert_close(torch.compile(block, backend=backend)(*inputs), block(*inputs))
    assert counts["fuse_rms_norm"] == 1


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_graphs_have_their_sizes(mode):
    rule = "rule flat(x: float[M, N]):\n    -(-x) -> reshape(reshape(x, [M * N]), [M, N])\n"
    x = torch.randn(3, 4)
    module = make_fx(lambda x: x.t().neg().neg().sin(), tracing_mode=mode)(x)
    result = rewritelang.parse(rule).apply(module)
    assert result.counts == {"flat": 1}
    torch.testing.assert_close(result.model(x), x.t().sin())
    pinned = rewritelang.parse(NEGATION + "    where x.shape[0] == 4\n").apply(module, verify=False)
    assert bool(pinned.counts) == (mode != "symbolic")


def test_a_hook_on_a_copy_sees_only_the_copys_gradient():
    def reversing(x):
        copied = x.clone()
        copied.register_hook(lambda gradient: -gradient)
        return copied + 3 * x

    x = torch.ones(2, requires_grad=True)
    torch.compile(reversing, backend=STD.backend("aot_eager"))(x).sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_the_cache_key_changes_once_a_rules_operator_is_defined():
    rewriting = rewritelang.parse('rule r(x):\n    -x -> call("late.neg", x)').inductor_pass()
    before = rewriting.uuid()
    library = torch.library.Library("late", "FRAGMENT")
    library.define("neg(Tensor x) -> Tensor")
    assert rewriting.uuid() != before
