import pytest

from rewritelang.check.fuzz import Status, fuzz_rules
from rewritelang.lang.compile.loader import load_rules
from rewritelang.lang.compile.rule import BUDGET_PHASES

# The rules that a backend can't express. Any other has to run there.
UNSUPPORTED = {
    "onnx": """
        add_rolled_product addcmul_as_mul channels_last_conv drop_empty_start
        floor_divide_integers fuse_variance_layer_norm index_as_take
        index_by_stored_ranges join_indices
        lower_adaptive_avg_pool lower_adaptive_max_pool lower_atan2 lower_biased_var
        lower_even_avg_pool lower_even_max_pool lower_flip lower_max_with_indices
        lower_min_with_indices lower_put lower_roll lower_roll_to_take lower_slice_scatter
        lower_slice_scatter_to_put lower_var narrow_floor_divide rsub_as_sub scaled_rsub_as_sub
        sqrt_as_rsqrt unequal_as_equal where_of_truths""",
    "fx": """
        attend_without_transposes batch_norm_into_gemm bias_gelu bias_into_gemm
        biases_into_attention cached_group_query_attention column_scales_into_gemm
        concat_of_sequence contrib_gelu contrib_rotary count_pieces difference_into_gemm
        drop_filled_pad drop_zero_cell drop_zero_gemm_bias drop_zero_gru_state
        drop_zero_rnn_state drop_zero_state embed_layer_norm erase_item fast_gelu first_item
        first_transpose_into_gemm fuse_capped_attention fuse_doubled_rotary
        fuse_interleaved_rotary fuse_partial_rotary fuse_rotary fuse_stored_rotary
        group_query_attention halves_as_split insert_item item_of_sequence item_of_unbound
        keep_log_sum_axes keep_log_sum_exp_axes keep_residual_apart keep_sum_square_axes
        length_of_sequence lower_interleaved_rotary lower_lp_normalize lower_packed_attention
        lower_packed_rotary lower_partial_rotary lower_rotary multi_head_attention
        permute_after_resize permute_after_sized_resize permute_as_reshape piece_of_sequence
        piece_of_sized_sequence quick_gelu recompute_sizes rejoin_sequence respell_expand
        respell_reshape restack_sequence rotate_without_transposes row_before_packed_attention
        row_before_rotary scale_into_gemm scatter_everything scatter_over_range
        second_transpose_into_gemm shape_range shift_into_gemm skip_layer_norm skip_rms_norm
        take_by_ranges thirds_as_split transpose_into_gemm transpose_of_gemm unmasked_attention""",
}


@pytest.mark.parametrize("backend", UNSUPPORTED)
def test_every_rule_of_the_library_passes_wherever_it_can_run(backend):
    # The forms for a budget take longer, and have their turn in tests/budget.
    rules = [r for r in load_rules(["std"], everything=True) if r.phase not in BUDGET_PHASES]
    if backend == "fx":
        # A case costs twice as much here, so CI leaves the lowerings for targets to ONNX.
        only_here = UNSUPPORTED["onnx"].split()
        rules = [r for r in rules if r.phase != "legalize" or r.name in only_here]
    report = fuzz_rules(rules, [backend], examples=10, seed=0, remember=False)
    assert not [str(r) for r in report.results if r.status in (Status.REFUTED, Status.UNTESTED)]
    unsupported = {r.rule for r in report.results if r.status is Status.UNSUPPORTED}
    assert unsupported == set(UNSUPPORTED[backend].split())
    assert min(r.fired for r in report.results if r.status is Status.PASSED) >= 10
