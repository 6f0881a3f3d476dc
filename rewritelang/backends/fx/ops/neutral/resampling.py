"""Upsampling, adaptive pools, and moves between channels and space."""

from typing import Any

from rewritelang.backends.forms import scaled, whole_factors
from rewritelang.backends.fx.ops.arguments import Arguments
from rewritelang.backends.fx.ops.emission import Emission
from rewritelang.backends.fx.ops.neutral.registry import Lifted, emits, lifts, must_have
from rewritelang.ir import Shape, Value, dims
from rewritelang.ir.types import need

_RANKS = (1, 2, 3)
# By the mode, and for `nearest` by how it places and rounds, then by the number of spatial axes.
_UPSAMPLERS: dict[tuple, str] = {
    **{("nearest", "asymmetric", "floor", n): f"upsample_nearest{n}d" for n in _RANKS},
    **{
        ("nearest", "half_pixel", "round_prefer_ceil", n): f"_upsample_nearest_exact{n}d"
        for n in _RANKS
    },
    **{("linear", n): f"upsample_{stem}linear{n}d" for n, stem in enumerate(("", "bi", "tri"), 1)},
    ("cubic", 2): "upsample_bicubic2d",
}
_FORMS = {name: form for form, name in _UPSAMPLERS.items()}


@lifts(*_FORMS)
def _resize(a: Arguments) -> Lifted:
    mode, *placing, space = _FORMS[a.name]
    need(a.x.rank == space + 2)
    if mode != "nearest":
        placing = ["align_corners" if a["align_corners"] else "half_pixel", "floor"]
    factors = a.get("scale_factors") or ()
    sizes = (
        a.sizes("output_size")
        if a.raw("output_size")
        else tuple(map(scaled, a.x.dims[2:], factors))
    )
    names = ["scales"] if space == 1 else ["scales_d", "scales_h", "scales_w"][-space:]
    for factor, old, new in zip(map(a.get, names), a.x.dims[2:], sizes):
        need(factor is None or scaled(old, factor) == new)
    return "resize", a.x, sizes, mode, *placing


@emits("resize")
def _emit_resize(e: Emission, _: str, x: Value, sizes: Shape, mode: str, *placing: str) -> Value:
    form = (mode, *placing, len(sizes)) if mode == "nearest" else (mode, len(sizes))
    is_known = form in _UPSAMPLERS and (mode == "nearest" or placing[0] != "asymmetric")
    must_have(is_known, f"{mode} resize of this rank with {' and '.join(placing)}")
    factors = None if dims.is_static(sizes) else whole_factors(x, sizes)
    named: dict[str, Any] = {"output_size": None if factors else e.sizes(sizes)}
    named |= {} if mode == "nearest" else {"align_corners": placing[0] == "align_corners"}
    return e.aten(f"{_UPSAMPLERS[form]}.vec", x, scale_factors=factors, **named)


@lifts(*(f"{stem}_pool{n}d" for stem in ("adaptive_avg", "adaptive_max") for n in _RANKS))
@lifts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive(a: Arguments) -> Lifted:
    sizes, space = a.sizes("output_size"), int(a.name[-2])
    if set(sizes) == {1}:
        return "mean" if "avg" in a.name else "amax", a.x, tuple(range(-space, 0)), True
    return a.name.lstrip("_")[:-2], a.x, sizes * (space // len(sizes))


@emits("adaptive_avg_pool", "adaptive_max_pool")
def _emit_adaptive(e: Emission, name: str, x: Value, sizes: Shape) -> Value:
    must_have(len(sizes) in _RANKS, f"{name} over {len(sizes)} axes")
    is_average = name == "adaptive_avg_pool"
    must_have(dims.is_static(sizes) or (is_average and sizes[1:]), f"such {name} to a dynamic size")
    hidden = "_" if e.core and is_average and sizes[1:] else ""
    return e.aten(f"{hidden}{name}{len(sizes)}d", x, e.sizes(sizes))


lifts("pixel_shuffle")(lambda a: ("depth_to_space", a.x, a["upscale_factor"], "CRD"))
lifts("pixel_unshuffle")(lambda a: ("space_to_depth", a.x, a["downscale_factor"], "CRD"))


@emits("depth_to_space", "space_to_depth")
def _emit_blocks(e: Emission, name: str, x: Value, block: int, mode: str) -> Value:
    must_have(mode == "CRD", f"{name} in the order {mode}")
    return e.aten("pixel_shuffle" if name == "depth_to_space" else "pixel_unshuffle", x, block)
