"""Generators for the operators that change a tensor's extent in space."""

from rewritelang.check.fuzz.generate.generators import divisors, extents, generates
from rewritelang.check.fuzz.generate.pending_call import PendingCall
from rewritelang.ir import Dim, Sym, Value
from rewritelang.ir.ops.resampling import COORDINATES, DEPTH_ORDERS, MODES, ROUNDINGS


def _image(call: PendingCall) -> Value:
    space = call.length(["sizes"], call.pick("space", (2, 2, 1, 2, 3)))
    wanted = call.ranked(space + 2, space + 2)
    extent = extents(call.pick, space)
    dynamic = [new if isinstance(new, Sym) else old for old, new in zip(extent, wanted[2:])]
    return call.tensor("x", (*wanted[:2], *dynamic))


@generates("resize")
def _resize(call: PendingCall) -> None:
    def size(axis: int, old: Dim) -> Dim:
        return call.pick(f"size{axis}", (2 * old, old, 3 * old, 2 * old, 2, 3, 5, 1, 8))

    call.param("sizes", tuple(size(*each) for each in enumerate(_image(call).dims[2:])))
    mode = call.param("mode", call.pick("mode", ("nearest", "linear", *MODES)))
    usual = "asymmetric" if mode == "nearest" else "half_pixel"
    coordinates = call.param("coordinates", call.pick("coordinates", (usual, usual, *COORDINATES)))
    usual = "round_prefer_ceil" if coordinates == "half_pixel" else "floor"
    call.param("rounding", call.pick("rounding", (usual,) * 4 + tuple(ROUNDINGS)))


@generates("adaptive_avg_pool", "adaptive_max_pool")
def _adaptive(call: PendingCall) -> None:
    space = _image(call).dims[2:]
    evenly = call.pick("evenly", (True, False))
    options = [divisors(size)[::-1] if evenly else [2, 3, 1, 5, 4] for size in space]
    sizes = [call.pick(f"size{axis}", each) for axis, each in enumerate(options)]
    call.param("sizes", (*sizes[:-1], 2) if set(sizes) == {1} else tuple(sizes))  # not global


@generates("depth_to_space", "space_to_depth")
def _blocks(call: PendingCall) -> None:
    block = call.param("block", call.pick("block", (2, 2, 3, 1)))
    batch, channels, *space = call.ranked(4, 4)
    if call.op.name == "depth_to_space":
        call.tensor("x", (batch, call.static("channels", channels) * block * block, *space))
    else:
        space = [call.static(f"extent{axis}", size) * block for axis, size in enumerate(space)]
        call.tensor("x", (batch, call.pick("channels.size", (1, 2, 3)), *space))
    call.param("mode", call.pick("mode", DEPTH_ORDERS))
