"""Makes a model round a random call, and runs it on onnxruntime in a process of its own."""

import contextlib
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import onnx
import onnxruntime
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from rewritelang.backends.onnx.io.protos import CODES, split_kind
from rewritelang.backends.onnx.ops.schemas import NEWEST_OPSET, OLDEST_OPSET, signature
from rewritelang.ir import dtypes
from tests.onnx_backend.calls import GENERATORS, Call, Data, Draw, numpy_dtype
from tests.onnx_backend.helpers import session

PLACES = ("main", "main", "function", "function", "If", "Loop")
_DTYPES = ("f32", "i64", "f64", "f16", "i32", "u8", "i8", "bool", "string")
_FEEDS = 4
# On sizes that don't fit each other, onnxruntime runs these and gives nonsense.
_UNCHECKED = ("onnx.Attention", "onnx.RotaryEmbedding")


def _run_each(model, feeds):
    onnxruntime.set_default_logger_severity(4)
    signal.setitimer(signal.ITIMER_PROF, 3)  # seconds of work, after which the process ends
    results = []
    for index, feed in enumerate(feeds):
        try:
            if not index:
                loaded = session(model)
            results.append(loaded.run(None, feed))
        except Exception as error:
            results.append(str(error))
            if not index:
                return results * len(feeds)
    return results


class Runtime:
    """onnxruntime crashes or hangs on some empty tensors."""

    def __init__(self):
        self._pool = None

    def run(self, model, feeds):
        """For each feed the outputs, or an error message. All fail if the first does."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_run_each, model.SerializeToString(), feeds).result()
        except BrokenProcessPool:
            self.close()
            return ["onnxruntime crashed"] * len(feeds)

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def opsets_of(kind):
    """The first and the last opset of each version of the operator."""
    versions = {}
    is_default = kind.startswith("onnx.")
    for opset in range(OLDEST_OPSET if is_default else 1, NEWEST_OPSET + 1 if is_default else 6):
        if (known := signature(kind, opset)) and not known.schema.deprecated:
            versions.setdefault(known.since, []).append(opset)
    return sorted({opset for each in versions.values() for opset in (each[0], each[-1])})


class Case:
    """The call's results are named `y0`, `y1` and so on, in whichever graph it stands."""

    def __init__(self, kind, seed):
        self.kind = kind
        self.draw = d = Draw(f"{kind} {seed}")
        self.numbers = np.random.default_rng(seed)
        self.domain, version = split_kind(kind)[0], d.choice(opsets_of(kind))
        d.opset = 17 if self.domain else version
        self.versions = {self.domain: 1 if self.domain == "com.microsoft" else version, "": d.opset}
        known = signature(kind, version)
        variables = known.type_names[kind == "onnx.Where"] or known.type_names[1]
        allowed = known.allowed[variables[0]]
        usable = [dtype for dtype in _DTYPES if dtype in allowed] or ["f32"]
        d.dtype = d.pick(usable[0], d.choice(usable[:2]), d.choice(usable))
        self.place = d.choice(PLACES) if d.opset >= 11 else "main"
        self.dynamic = d.pick(0, 0.5, 1, 1)
        self.nodes, self.declared, self.fed, self.sizes = [], [], {}, {}
        self.results = self._call(GENERATORS[kind](d), kind, "y")
        self.model = self._model()
        self.feeds = [
            self._feed(redraw=index and kind not in _UNCHECKED) for index in range(_FEEDS)
        ]

    def __str__(self):
        return onnx.printer.to_text(self.model)

    def declare_outputs(self, results):
        """Gives the outputs the dtypes and ranks that the checker asks for."""
        for declared, result in zip(self.model.graph.output, results):
            if isinstance(result, np.ndarray):
                code = helper.np_dtype_to_tensor_dtype(result.dtype)
                declared.type.CopyFrom(helper.make_tensor_type_proto(code, [None] * result.ndim))

    # The call

    def _call(self, call, kind, stem):
        d, (domain, op_type) = self.draw, split_kind(kind)
        known = signature(kind, self.versions[domain])
        flags = [name for name, default in known.defaults.items() if repr(default) in ("0", "1")]
        named = {name: d.pick(None, None, 0, 1) for name in flags} | call.named
        inputs = list(call.inputs)
        inputs += [named.get(name) for name in known.inputs[len(inputs) :]]
        while inputs and inputs[-1] is None:
            inputs.pop()
        count = min(call.outputs, known.output_counts.stop - 1)
        names = [self._operand(each) for each in inputs]
        node = helper.make_node(op_type, names, [f"{stem}{i}" for i in range(count)], domain=domain)
        for name, declared in known.attribute_types.items():
            if (value := named.get(name)) is not None:
                if isinstance(value, np.ndarray | np.generic):
                    is_tensor = declared == AttributeProto.TENSOR
                    value = numpy_helper.from_array(value) if is_tensor else value.tolist()
                value = float(value) if declared == AttributeProto.FLOAT else value
                node.attribute.append(helper.make_attribute(name, value, attr_type=declared))
        self.nodes.append(node)
        return list(node.output)

    def _operand(self, given):
        d = self.draw
        if given is None:
            return ""
        if isinstance(given, Call):
            return self._call(given, given.kind, f"inner{len(self.nodes)}_")[0]
        if isinstance(given, dict):
            value = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
            return self._input(given, helper.make_map_type_proto(TensorProto.INT64, value))
        if isinstance(given, Data):
            if given.dtype != "i64" or not 0 < np.prod(given.shape) <= 4 or d.pick(0, 0, 1):
                return self._data(given)
            given = self._array(given, given.shape)
        array = np.asarray(given, getattr(given, "dtype", np.int64))
        way = d.pick("constant", "constant", "computed", "computed", "fed")
        if way == "computed" and array.dtype == np.int64 and array.size:
            joined = self._node("Concat", *map(self._computed, array.ravel().tolist()), axis=0)
            return self._node("Reshape", joined, self._constant(np.int64(array.shape)))
        if way == "fed":
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            return self._input(array, helper.make_tensor_type_proto(code, array.shape))
        return self._constant(array)

    def _computed(self, number):
        """A vector of this number, which may come from an input's size."""
        offset = self.draw.pick(0, 0, 0, 2) if number >= 0 else 3
        if not 0 <= number + offset < 99 or not self.draw.pick(0, 1, 1):
            return self._constant(np.int64([number]))
        size = self._node("Shape", self._data(Data((number + offset,), "f32")))
        return self._node("Sub", size, self._constant(np.int64([offset]))) if offset else size

    def _data(self, data):
        d, shape = self.draw, []
        for size in data.shape:
            name = d.pick(*[f"n{size}"] * 3, f"m{len(self.sizes)}")
            shape.append(name if d.random() < self.dynamic else size)
            self.sizes[name] = size
        declared = helper.make_tensor_type_proto(CODES[data.dtype], shape)
        return self._input(data._replace(shape=tuple(shape)), declared)

    def _input(self, given, declared):
        self.fed[name := f"x{len(self.fed)}"] = given
        self.declared.append(helper.make_value_info(name, declared))
        return name

    def _constant(self, array):
        return self._node("Constant", value=numpy_helper.from_array(array))

    def _node(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    # The model

    def _model(self):
        inner, functions = self.nodes, []
        self.nodes, names = [], [f"out{i}" for i in range(len(self.results))]
        results = [onnx.ValueInfoProto(name=name) for name in self.results]
        imports = [helper.make_opsetid(*each) for each in (*self.versions.items(), ("local", 1))]
        if self.place == "main":
            self.nodes, names = inner, self.results
        elif self.place == "function":
            functions = self._functions(inner, names, imports)
        elif self.place == "If":
            branch = helper.make_graph(inner, "branch", [], results)
            flag = self._data(Data((), "bool"))
            self.nodes = [
                helper.make_node("If", [flag], names, then_branch=branch, else_branch=branch)
            ]
        else:
            count = helper.make_tensor_value_info("i", TensorProto.INT64, [])
            go, more = (helper.make_tensor_value_info(n, TensorProto.BOOL, []) for n in "ab")
            inner.append(helper.make_node("Identity", ["a"], ["b"]))
            looped = helper.make_graph(inner, "loop", [count, go], [more, *results])
            once = self._input(np.array(1), count.type)
            self.nodes = [helper.make_node("Loop", [once, ""], names, body=looped)]
        outputs = [onnx.ValueInfoProto(name=name) for name in names]
        graph = helper.make_graph(self.nodes, "main", self.declared, outputs)
        ir_version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 10)
        return helper.make_model(
            graph, opset_imports=imports, ir_version=ir_version, functions=functions
        )

    def _functions(self, inner, names, imports):
        """The attributes come from the call or from defaults, and may pass through two calls."""
        d, inputs, functions = self.draw, list(self.fed), []
        for depth in range(d.pick(1, 1, 2)):
            call = helper.make_node(f"F{depth}", inputs, self.results, domain="local")
            function = helper.make_function(
                "local", call.op_type, inputs, self.results, [], imports
            )
            for attribute in inner[-1].attribute:
                if attribute.type != AttributeProto.GRAPH and d.pick(0, 0, 1):
                    given = d.pick(call.attribute, function.attribute_proto).add()
                    given.CopyFrom(attribute)
                    given.name = f"{attribute.name}_{depth}"
                    name, declared = attribute.name, attribute.type
                    attribute.CopyFrom(AttributeProto(name=name, type=declared))
                    attribute.ref_attr_name = given.name
            function.attribute.extend(each.name for each in call.attribute)
            function.node.extend(inner)
            for declared in self.declared if d.pick(0, 1) else ():
                # The function's own names for sizes mean other things outside it.
                function.value_info.append(declared)
                for dim in function.value_info[-1].type.tensor_type.shape.dim:
                    dim.dim_param = d.choice([*self.sizes, "s0", "s1"])
            functions, inner = [*functions, function], [call]
        call.output[:] = names
        self.nodes = inner
        return functions

    # The inputs

    def _feed(self, redraw):
        d = self.draw
        sizes = {k: d.pick(n, n, d.size(), 0, 1) if redraw else n for k, n in self.sizes.items()}
        return {
            name: self._array(given, [sizes.get(n, n) for n in given.shape])
            if isinstance(given, Data)
            else given
            for name, given in self.fed.items()
        }

    def _array(self, data, shape):
        if data.dtype == "string":
            return np.array(self.numbers.choice(["a b", "1", "c"], shape), object)
        if data.values or data.dtype not in dtypes.FLOATS:
            found = self.numbers.choice(data.values or [0, 1, 0, 2, 3, -1], shape)
        else:
            found = self.numbers.normal(size=shape)
        return np.asarray(found).astype(numpy_dtype(data.dtype))


def running_cases(runtime, kind, seeds, count):
    """Cases that onnxruntime runs, each with the outputs for those of its feeds that run."""
    for seed in seeds:
        case = Case(kind, seed)
        results = runtime.run(case.model, case.feeds)
        if not isinstance(results[0], str):
            kept = [pair for pair in zip(case.feeds, results) if not isinstance(pair[1], str)]
            case.feeds, results = map(list, zip(*kept))
            yield seed, case, results
            if not (count := count - 1):
                return


def is_valid(model):
    with contextlib.suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        onnx.checker.check_model(model, full_check=True)
        return True
    return False
