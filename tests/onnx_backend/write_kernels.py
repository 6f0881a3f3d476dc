"""Regenerates the backend's table of CPU kernels from the installed onnxruntime."""

import json

from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from rewritelang.backends.onnx.io.protos import dtype_named, kind_of
from rewritelang.backends.onnx.ops.schemas import KERNELS, OPEN_ENDED

if __name__ == "__main__":
    table = {}
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            first, last = kernel.version_range
            dtypes = {
                name: " ".join(sorted(dtype_named(t) for t in types if t.startswith("tensor")))
                for name, types in sorted(kernel.type_constraints.items())
            }
            row = json.dumps([first, min(last, OPEN_ENDED), dtypes])
            table.setdefault(kind_of(kernel.domain, kernel.op_name), set()).add(row)
    lines = (f'"{kind}": [{", ".join(sorted(rows))}]' for kind, rows in sorted(table.items()))
    KERNELS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
