"""Measure rewritelang against other tools, and renew the figures in docs/performance.md.

    python -m tests.benchmarks FOLDER [SECTION ...]

FOLDER gets the corpus (2.5 GB, downloaded and exported once), results.json, and up to 8 GiB of
scratch files. Sections that aren't named keep their earlier results. Needs the `bench` extra.
"""

import argparse
import compileall
import json
import os
import platform
import sys
import time
from importlib import import_module, metadata
from multiprocessing import get_context
from pathlib import Path

import rewritelang
from tests.benchmarks import corpus
from tests.benchmarks.measuring import Setting

# Each is a function in that module, which yields rows. The last one takes the time that is left.
SECTIONS = {
    "startup": "scaling",
    "rules": "scaling",
    "step": "rewrite_step",
    "tools": "onnx_models",
    "programs": "torch_models",
    "growth": "scaling",
    "weights": "scaling",
    "features": "features",
    "checking": "features",
    "exact": "exact",
    "budget": "budget",
    "token": "budget",
    "agreement": "budget",
    "latency": "onnx_models",
}
_NEED_CORPUS = {"tools", "programs", "latency", "exact", "budget", "token", "agreement"}
_PACKAGES = (
    "onnx", "onnxruntime", "torch", "numpy", "ml_dtypes", "onnxscript", "onnxslim", "onnxsim",
    "onnxoptimizer",
)  # fmt: skip


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sections", nargs="*", help=f"{', '.join(SECTIONS)}, or page for none")
    parser.add_argument("--models", nargs="+", choices=corpus.MODELS, help="a trial on only these")
    parser.add_argument(
        "--scale", type=float, default=1, help="a trial on smaller generated models"
    )
    parser.add_argument("--minutes", type=float, default=60, help="start nothing new after this")
    args = parser.parse_args()
    if unknown := set(args.sections) - {*SECTIONS, "page"}:
        parser.error(f"there is no section {min(unknown)}")
    sections = [name for name in SECTIONS if name in (args.sections or SECTIONS)]
    folder, names = args.folder.resolve(), args.models or list(corpus.MODELS)
    is_trial = bool(args.models) or args.scale != 1
    output = folder / "trial" if is_trial else folder
    output.mkdir(parents=True, exist_ok=True)
    results = output / "results.json"

    if _NEED_CORPUS & set(sections) and not _in_own_process(corpus.build_missing, folder, names):
        sys.exit("the corpus couldn't be built")
    compileall.compile_dir(Path(rewritelang.__file__).parent, quiet=1)  # as pip does
    setting = Setting(folder, names, args.scale, time.time() + 60 * args.minutes)
    if sections:
        _store(results, "machine", _machine())
    failed = [name for name in sections if not _in_own_process(_measure, name, setting, results)]

    from tests.benchmarks.page import DOCS, write_page

    write_page(json.loads(results.read_text()), output if is_trial else DOCS)
    sys.exit(f"Incomplete; run these sections again: {' '.join(failed)}" if failed else 0)


def _in_own_process(function, *arguments):
    """So that no section inherits another's heap or threads, or ends with it in a crash."""
    process = get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode == 0


def _measure(section, setting, results):
    def check_time():
        if setting.seconds_left() < 0:
            sys.exit(f"{section}: out of time")

    check_time()
    rows, start = [], time.time()
    _store(results, section, rows)
    for row in getattr(import_module(f"tests.benchmarks.{SECTIONS[section]}"), section)(setting):
        rows.append(row)
        _store(results, section, rows)
        print(f"{section} {time.time() - start:4.0f} s", json.dumps(row), flush=True)
        check_time()


def _store(results, key, value):
    earlier = json.loads(results.read_text()) if results.exists() else {}
    results.write_text(json.dumps(earlier | {key: value}, indent=1))


def _machine():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {
        "processor": models[0] if models else platform.machine(),
        "cores": os.cpu_count(),
        "memory_gib": round(memory / 2**30),
        "system": platform.system(),
        "versions": {"Python": platform.python_version()}
        | {name: metadata.version(name) for name in _PACKAGES},
    }


if __name__ == "__main__":
    main()
