"""The safe loader. Each hostile archive, if it were run, would only create a marker file."""

import collections
import contextlib
import dataclasses
import io
import json
import sys
import warnings
import zipfile

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from rewritelang.backends.fx.archive.loader import explain_unusable, load_archive, load_pickled
from rewritelang.errors import InputError

GRAPH = "models/model.json"
WEIGHTS = "data/weights/model_weights_config.json"
SAMPLES = "data/sample_inputs/model.pt"


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    absent: torch.Tensor | None = None


Pair = collections.namedtuple("Pair", "left right")
torch.export.register_dataclass(Box, serialized_type_name="archive_test.Box")
pytree._register_namedtuple(Pair, serialized_type_name="archive_test.Pair")


class Net(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(torch.arange(3.0))

    def forward(self, x, **options):
        return self.function(self, x, **options)


def export(function, x=None, **options):
    return torch.export.export(Net(function), (torch.ones(4, 3) if x is None else x,), **options)


def saved(program, **options):
    buffer = io.BytesIO()
    torch.export.save(program, buffer, **options)
    return buffer.getvalue()


def pickled(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def entries_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(entries, root="model/", compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(buffer, "w", compression) as out:
        for name, data in entries.items() if isinstance(entries, dict) else entries:
            out.writestr(root + name, data)
    return buffer.getvalue()


def edited(entries, name, *keys, to):
    """The entries, with one value of a JSON file changed."""
    document = place = json.loads(entries[name])
    for key in keys[:-1]:
        place = place[key]
    place[keys[-1]] = to
    return entries | {name: json.dumps(document).encode()}


def renamed(entries, old, new):
    """The entries, with a whole JSON string replaced wherever it stands."""
    old, new = json.dumps(old).encode(), json.dumps(new).encode()
    assert old in entries[GRAPH]
    return entries | {name: entries[name].replace(old, new) for name in (GRAPH, WEIGHTS)}


@pytest.fixture
def load(tmp_path):
    def load(data):
        path = tmp_path / "a model.pt2"
        path.write_bytes(data if isinstance(data, bytes) else zipped(data))
        return load_archive(path)

    return load


# Ordinary exports


def regions(net, x):
    with torch.no_grad():
        y = x * net.weight
    with torch.autocast("cpu", torch.bfloat16):
        return y @ x.T


def data_dependent(net, x):
    count = x.sum().long().item()
    torch._check(count >= 0)
    return x.nonzero(), torch.zeros(count), x[x > 0] * x.max().item()


def size_arithmetic(net, x):
    n = x.shape[0]
    y = x[: n // 2] if n % 2 == 0 and n**2 > 9 else x
    return y * n**0.5 / max(n, 3), x.new_ones(torch.sym_min(n, 5))


def containers(net, x):
    lists = collections.defaultdict(list, a=x + 2)
    return {"it's": Box(x + 1), 3: Pair(x * 2, None), "lists": lists, "max": x.max(0)[0]}


ORDINARY = {
    "regions": lambda: export(regions),
    "data-dependent sizes": lambda: export(data_dependent),
    "guards": lambda: export(size_arithmetic, dynamic_shapes=({0: Dim.AUTO},)),
    "derived dims": lambda: export(
        lambda net, x: x["a"][1::2] + x["b"],
        {"a": torch.ones(9), "b": torch.ones(4)},
        dynamic_shapes=({"a": {0: 2 * Dim("n", max=50) + 1}, "b": {0: Dim("n", max=50)}},),
    ),
    "cond": lambda: export(lambda net, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
    "vmap": lambda: export(lambda net, x: torch.vmap(torch.dot)(x, x)),
    "containers": lambda: export(containers),
    "container inputs": lambda: export(
        lambda net, x: x.left.value + x.right, Pair(Box(torch.ones(2)), torch.ones(2))
    ),
    "keywords": lambda: export(
        lambda net, x, y, mode, k: torch.div(x, y, rounding_mode=mode).clamp(max=float("inf")) * k,
        kwargs={"y": torch.full((3,), 0.3), "mode": "floor", "k": 1.5},
    ),
    "functional": lambda: export(lambda net, x: (x + net.weight).relu_()).run_decompositions({}),
    "core": lambda: export(lambda net, x: (1 - x).softmax(0) @ net.weight).run_decompositions(),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_exports_load(name, load):
    program = ORDINARY[name]()
    loaded, _ = load(saved(program))
    args, kwargs = loaded.example_inputs
    got, got_spec = pytree.tree_flatten(loaded.module()(*args, **kwargs))
    want, want_spec = pytree.tree_flatten(program.module()(*args, **kwargs))
    assert got_spec == want_spec
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert loaded._guards_code == program._guards_code
    assert {*map(str, loaded.range_constraints)} == {*map(str, program.range_constraints)}


def test_state_and_extra_files_are_kept(load):
    net = Net(lambda net, x: (x * net.tied * net.half_ * net.table, net.tail, net.nothing))
    net.tied = net.weight
    net.table = torch.tensor([1, 2, 3])
    net.register_buffer("half_", torch.full((3,), 2, dtype=torch.bfloat16), persistent=False)
    net.register_buffer("tail", torch.arange(9.0)[3::2])
    net.register_buffer("nothing", torch.ones(0, 2))
    x, extras = torch.ones(3), {"notes/é.txt": "kept"}
    loaded, found = load(saved(torch.export.export(net, (x,)), extra_files=extras))
    assert found == extras
    assert loaded.state_dict["tied"].data_ptr() == loaded.state_dict["weight"].data_ptr()
    assert loaded.state_dict["weight"].requires_grad
    assert loaded.constants["half_"].dtype == torch.bfloat16
    torch.testing.assert_close(loaded.module()(x), net(x))


def test_meta_weights_load(load):
    net = torch.nn.Linear(2, 3, device="meta")
    loaded, _ = load(saved(torch.export.export(net, (torch.ones(2, device="meta"),))))
    assert loaded.state_dict["weight"].is_meta


def test_unregistered_containers_keep_their_spec(load):
    x = Pair(Box(torch.ones(2)), torch.ones(2))
    entries = entries_of(saved(export(lambda net, x: Box(Pair(x.left.value + 1, x.right)), x)))
    entries[GRAPH] = entries[GRAPH].replace(b"archive_test.", b"not_installed.")
    loaded, _ = load(entries)
    given = pytree.tree_unflatten([torch.ones(2)] * 2, loaded.call_spec.in_spec)[0]
    assert [t.tolist() for t in pytree.tree_leaves(loaded.module()(*given))] == [[2, 2], [1, 1]]
    before, after = (json.loads(e[GRAPH]) for e in (entries, entries_of(saved(loaded))))
    for key in ("module_call_graph", "treespec_namedtuple_fields"):
        assert after["graph_module"][key] == before["graph_module"][key]
    assert "not_installed.Box" not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


def test_registered_custom_operators_load_unless_they_take_text(load, plain):
    with torch.library._scoped_library("archive_test", "DEF") as library:
        library.define("same(Tensor self) -> Tensor")
        library.define("named(Tensor self, str path='') -> Tensor")
        library.impl("same", torch.clone, "CPU")
        loaded, _ = load(renamed(plain, RELU, "torch.ops.archive_test.same.default"))
        assert "archive_test.same" in loaded.graph_module.code
        with pytest.raises(InputError, match="takes text"):
            load(renamed(plain, RELU, "torch.ops.archive_test.named.default"))


# Archives that aren't plain data

RELU = "torch.ops.aten.relu.default"
NODES = ("graph_module", "graph", "nodes")
CALL = ("graph_module", "module_call_graph", 0, "signature")
META = ("config", "weight", "tensor_meta")
# Creates the marker in the working folder, with no quote or dot for torch to trip over.
TOUCH = "open(chr(109),chr(119))"


class Touch:
    def __reduce__(self):
        return open, ("m", "w")


@pytest.fixture(scope="module")
def plain():
    class Plain(Net):
        def forward(self, x, mode):
            return (x * self.weight).relu()

    inputs = (torch.ones(4, 3),), {"mode": "fast"}
    program = torch.export.export(Plain(None), *inputs, dynamic_shapes=({0: Dim("n")}, None))
    return entries_of(saved(program))


@pytest.fixture
def marker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "marker_module.py").write_text(f"{TOUCH}.close()\nthing = {{'a': 1}}")
    yield tmp_path / "m"
    sys.modules.pop("marker_module", None)


def with_size(entries, text):
    size = ("graph_module", "graph", "tensor_values", "x", "sizes", 0, "as_expr", "expr_str")
    return edited(entries, GRAPH, *size, to=text)


def with_guard(entries, text):
    return edited(entries, GRAPH, "guards_code", to=[text])


def with_output(entries, kind, context):
    leaf = {"type": None, "context": None, "children_spec": []}
    spec = [1, {"type": kind, "context": context, "children_spec": [leaf]}]
    return edited(entries, GRAPH, *CALL, "out_spec", to=json.dumps(spec))


def with_call(entries, target, **arguments):
    inputs = [{"name": name, "arg": arg, "kind": 2} for name, arg in arguments.items()]
    entries = edited(entries, GRAPH, *NODES, -1, "inputs", to=inputs)
    return edited(entries, GRAPH, *NODES, -1, "target", to=target)


def with_pickled_weight(entries):
    entries = edited(entries, WEIGHTS, "config", "weight", "use_pickle", to=True)
    return entries | {"data/weights/weight_0": pickled(Touch())}


def with_pickled_constant(entries):
    payload = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True}
    config = "data/constants/model_constants_config.json"
    entries = edited(entries, config, "config", to={"c": payload | {"tensor_meta": None}})
    return entries | {"data/constants/opaque_obj_0": b"cbuiltins\nopen\n(Vm\nVw\ntR."}


def old_format(entries):
    pickles = ("state_dict", "constants", "example_inputs")
    old = {f"serialized_{name}.pt": pickled(Touch()) for name in pickles}
    return zipped(old | {"serialized_exported_program.json": entries[GRAPH], "version": "8.2"}, "")


FACTORY = {"default_factory_module": "marker_module", "default_factory_name": "thing"}
ENUM = {"__enum__": True, "fqn": "marker_module:thing", "name": "a"}

# With torch's own loader, each of these does create the marker.
LIVE = {
    "samples": (lambda e: e | {SAMPLES: pickled(Touch())}, "pickle that would call"),
    "weight": (with_pickled_weight, "pickled object"),
    "constant": (with_pickled_constant, "neither a graph nor raw"),
    "old weights": (lambda e: e | {"data/weights/model.pt": pickled(Touch())}, "neither a graph"),
    "old format": (old_format, "torch 2.7"),
    "size": (lambda e: with_size(e, TOUCH), "not plain arithmetic"),
    "text in a size": (lambda e: with_size(e, f"Max('{TOUCH}', 1)"), "not plain arithmetic"),
    "guard": (lambda e: with_guard(e, TOUCH), "not plain arithmetic"),
    "string input": (lambda e: renamed(e, "fast", f"' or {TOUCH} or '"), "out of its quotes"),
    "parameter name": (lambda e: renamed(e, "weight", f'w" if {TOUCH} else "'), "its quotes"),
    "defaultdict": (
        lambda e: with_output(e, "collections.defaultdict", FACTORY | {"dict_context": ["a"]}),
        "would import 'marker_module",
    ),
    "enum": (lambda e: with_output(e, "builtins.dict", json.dumps([ENUM])), "would import"),
    "from_file": (
        lambda e: with_call(
            e,
            "torch.ops.aten.from_file.default",
            filename={"as_string": "m"},
            shared={"as_bool": True},
            size={"as_int": 1},
        ),
        "only computes",
    ),
}

OTHERS = {
    "value name": (lambda e: renamed(e, "p_weight", f"p={TOUCH}"), "not an identifier"),
    "argument name": (
        lambda e: edited(e, GRAPH, *CALL, "forward_arg_names", to=["x", f"mode={TOUCH}"]),
        "not an identifier",
    ),
    "keyword": (
        lambda e: with_call(e, "torch.ops.higher_order.wrap", **{f"a={TOUCH},b": {"as_int": 1}}),
        "not an identifier",
    ),
    "wrong scalar type": (lambda e: renamed(e, "as_string", "as_int"), "as_int can't be"),
    "attribute of torch": (lambda e: renamed(e, RELU, "torch.os.mkdir"), "only computes"),
    "script builtin": (lambda e: renamed(e, RELU, "torch.ops.aten.save.default"), "only computes"),
    "file library": (
        lambda e: renamed(e, RELU, "torch.ops.debugprims.load_tensor.default"),
        "only computes",
    ),
    "operator as argument": (
        lambda e: with_call(e, "torch.ops.higher_order.wrap", f={"as_operator": "torch.save"}),
        "only computes",
    ),
    "unknown operator": (lambda e: renamed(e, RELU, "torch.ops.my.op.default"), "isn't registered"),
    "script object": (
        lambda e: with_call(e, RELU, self={"as_custom_obj": {"name": "a", "class_fqn": "b"}}),
        "script object",
    ),
    "compiled code": (lambda e: e | {"data/aotinductor/model/a.so": b""}, "compiled code"),
    "module method": (lambda e: renamed(e, "weight", "to_folder"), "torch's own objects"),
    "respelled method": (lambda e: renamed(e, "weight", "\uff54o_folder"), "torch's own objects"),
    "tensor method": (
        lambda e: e | {WEIGHTS: renamed(e, "weight", "weight.type")[WEIGHTS]},
        "torch's own objects",
    ),
    "through a tensor": (
        lambda e: e | {WEIGHTS: renamed(e, "weight", "weight.numpy")[WEIGHTS]},
        "reaches into 'weight'",
    ),
    "source function": (
        lambda e: edited(e, GRAPH, *NODES, 0, "metadata", "source_fn_stack", to="a,torch.os.path"),
        "leads out of torch",
    ),
    "sample key": (
        lambda e: e | {SAMPLES: pickled((({f"'+{TOUCH}+'": torch.ones(1)},), {}))},
        "input key",
    ),
    "guard key": (lambda e: with_guard(e, f"L['\"+{TOUCH}+\"'] == 1"), "not plain arithmetic"),
    "guard method": (lambda e: with_guard(e, "L['x'].numpy().tofile(1)"), "not plain arithmetic"),
    "named tuple": (lambda e: with_output(e, "collections.namedtuple", "builtins.list"), "passes"),
    "duplicate": (lambda e: zipped([*e.items(), (GRAPH, with_size(e, TOUCH)[GRAPH])]), "2 entries"),
    "duplicate by case": (lambda e: e | {GRAPH.upper(): with_size(e, TOUCH)[GRAPH]}, "2 entries"),
    "two programs": (lambda e: e | {"models/b.json": with_size(e, TOUCH)[GRAPH]}, "2 programs"),
    "two zips in one file": (lambda e: zipped(e) + old_format(e), "a model.pt2"),
    "zip bomb": (
        lambda e: zipped(e | {"extra/a": bytes(10**7)}, compression=zipfile.ZIP_DEFLATED),
        "unpacks to",
    ),
    "tower of powers": (lambda e: with_size(e, "Pow(9, Pow(9, Pow(9, 9)))"), "too large"),
    "symbol number": (
        lambda e: edited(e, GRAPH, "range_constraints", "u" + "9" * 15, to={}),
        "too high",
    ),
    "short storage": (lambda e: e | {"data/weights/weight_0": bytes(8)}, "needs 12 bytes, but 8"),
    "no storage": (lambda e: e | {"data/weights/weight_0": b""}, "needs 12 bytes, but 0"),
    "offset": (lambda e: edited(e, WEIGHTS, *META, "storage_offset", to={"as_int": 1}), "needs 16"),
    "stride": (lambda e: edited(e, WEIGHTS, *META, "strides", to=[{"as_int": -1}]), "impossible"),
}


@pytest.mark.parametrize("route", LIVE | OTHERS)
def test_refused_without_running(route, plain, load, marker):
    change, reason = (LIVE | OTHERS)[route]
    with pytest.raises(InputError, match=reason) as refusal:
        load(change(plain))
    assert "\n" not in str(refusal.value)
    assert not marker.exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", LIVE)
def test_the_marker_shows_when_an_archive_is_run(route, plain, marker):
    data = LIVE[route][0](plain)
    with contextlib.suppress(Exception):
        program = torch.export.load(io.BytesIO(data if isinstance(data, bytes) else zipped(data)))
        program.module()(torch.ones(4, 3), mode="fast")
    assert marker.exists()


# Other files


def scripted():
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), buffer)
    return buffer.getvalue()


def traced():
    return torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.ReLU()))


STATE = {"weight": torch.ones(2)}
UNUSABLE = {
    "is empty": lambda: b"",
    "Git LFS": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "truncated": lambda: pickled(STATE)[:-200],
    "state dict.*torch.export.save": lambda: pickled(STATE),
    "state dict or": lambda: pickled(STATE, _use_new_zipfile_serialization=False),
    "TorchScript.*torch.export.save": scripted,
    "module with no FX graph": lambda: pickled(torch.nn.Linear(1, 1)),
    "not a PyTorch model": lambda: b"hello",
    "no PyTorch model in it": lambda: zipped({"a.txt": b""}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("message", UNUSABLE)
@pytest.mark.parametrize("opener", [load_archive, load_pickled])
def test_other_files_are_named(opener, message, tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(UNUSABLE[message]())
    with pytest.raises(InputError, match=message) as error:
        opener(path)
    assert str(error.value) == explain_unusable(path)


def test_truncated_archives(plain, load):
    data = zipped(plain)
    for length in range(10, len(data), len(data) // 12):
        with pytest.raises(InputError, match="is truncated"):
            load(data[:length])


@pytest.mark.parametrize("opener", [load_archive, load_pickled])
def test_missing_file(opener, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        opener(tmp_path / "model.pt2")


def test_a_pickled_graph_module_runs_only_when_trusted(marker):
    module, path = traced(), marker.with_name("model.pt")
    module.note = Touch()
    path.write_bytes(pickled(module))
    assert "pass --trust" in explain_unusable(path)
    with pytest.raises(InputError, match="pass --trust"):
        load_archive(path)
    assert not marker.exists()
    loaded = load_pickled(path)
    loaded.note.close()
    assert loaded(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
    assert marker.exists()
