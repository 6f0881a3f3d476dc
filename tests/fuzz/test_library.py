from rewritelang.check.fuzz import Status, fuzz_rules
from rewritelang.lang.compile.loader import load_rules
from rewritelang.lang.compile.rule import BUDGET_PHASES

# The rules that a backend can't express. Any other has to run there.
UNSUPPORTED = {
    "onnx": """add_rolled_product drop_empty_start fuse_variance_layer_norm rsub_as_sub
        scaled_rsub_as_sub""",
    "fx": """attend_without_transposes bias_gelu contrib_gelu drop_resize drop_zero_state
        fast_gelu fuse_doubled_rotary fuse_interleaved_rotary fuse_partial_rotary fuse_rotary
        fuse_stored_rotary halves_as_split lower_interleaved_rotary lower_packed_attention
        lower_packed_rotary lower_partial_rotary lower_rotary multi_head_attention
        permute_as_reshape piece_of_sequence piece_of_sized_sequence quick_gelu recompute_sizes
        respell_expand respell_reshape rotate_without_transposes scatter_everything shape_range
        row_before_packed_attention row_before_rotary
        skip_layer_norm skip_rms_norm take_by_ranges thirds_as_split transpose_into_gemm""",
}


def test_every_rule_of_the_library_passes_wherever_it_can_run():
    # The forms for a budget take longer, and have their turn in tests/budget.
    rules = [r for r in load_rules(["std"], everything=True) if r.phase not in BUDGET_PHASES]
    report = fuzz_rules(rules, ["onnx", "fx"], examples=12, seed=0, remember=False)
    report.raise_on_failure()
    for backend, names in UNSUPPORTED.items():
        results = [each for each in report.results if each.backend == backend]
        assert {r.rule for r in results if r.status is Status.UNSUPPORTED} == set(names.split())
        assert min(r.fired for r in results if r.status is Status.PASSED) >= 10
