"""Other ONNX optimizers on the cases of the whole library.

    python -m tests.benchmarks.peer_faults onnxscript onnxslim onnxsim onnxoptimizer

Prints each shrunk counterexample. A person has to judge them: an optimizer may assume more than the
rule that supplied the case does, such as that no value is NaN.
"""

import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context

import onnxoptimizer
import onnxscript.optimizer
import onnxsim
import onnxslim

from rewritelang.check.fuzz import fuzz_rules
from rewritelang.lang.compile.loader import load_rules
from rewritelang.lang.compile.rule import BUDGET_PHASES

PEERS = {
    "onnxscript": onnxscript.optimizer.optimize,
    "onnxslim": onnxslim.slim,
    "onnxsim": lambda model: onnxsim.simplify(model)[0],
    "onnxoptimizer": onnxoptimizer.optimize,
}
RULES = {r.name: r for r in load_rules(["std"], everything=True) if r.phase not in BUDGET_PHASES}


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("peers", nargs="+", choices=PEERS)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES), metavar="RULE")
    parser.add_argument("--examples", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for peer in args.peers:
        statuses, models = Counter(), 0
        for name, results in _surviving(peer, args.rules, args.examples, args.seed):
            if results is None:
                statuses["crashed"] += 1
                print(f"{peer}: {name}: the process died\n", flush=True)
            for result in results or ():
                statuses[str(result.status)] += 1
                models += result.fired
                if result.counterexample:
                    print(f"{peer}: {result}\n", flush=True)
        print(f"{peer}: {models} models, {dict(statuses)}\n", flush=True)


def _surviving(peer, names, examples, seed):
    """Two of the peers are C++, and may take their process with them."""
    waiting = list(names)
    while waiting:
        with ProcessPoolExecutor(1, get_context("fork")) as pool:
            try:
                while waiting:
                    name = waiting.pop(0)
                    yield name, pool.submit(_fuzzed, peer, name, examples, seed).result()
            except BrokenProcessPool:
                yield name, None


def _fuzzed(peer, name, examples, seed):
    options = {"jobs": 1, "remember": False, "transform": PEERS[peer]}
    return fuzz_rules([RULES[name]], ["onnx"], examples, seed, **options).results


if __name__ == "__main__":
    main()
