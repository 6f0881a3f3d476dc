"""How time, memory, latency and equivalence are measured, for every section alike."""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

LONGEST_PROCESS = 120
_REPEAT_SECONDS = 5
_MOST_REPEATS = 9
_LEAST_ROUNDS = 5
_WANTED_NOISE = 0.01
_TOLERANCE = 2e-3
# A small process starts each command, because a child's peak memory starts at its parent's.
# It has an alarm, since `wait` with a timeout polls, and would round times up by as much as 50 ms.
_LAUNCHER = """
import json, resource, signal, subprocess, sys, time
limit, start = int(sys.argv[1]), time.perf_counter()
child = subprocess.Popen(sys.argv[2:], stdout=sys.stderr)
signal.signal(signal.SIGALRM, lambda *_: child.kill())
signal.alarm(limit)
code, seconds = child.wait(), time.perf_counter() - start
failure = None if not code else f"over {limit} s" if seconds >= limit else "crash"
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
peak >>= 20 if sys.platform == "darwin" else 10
print(json.dumps([failure, seconds, peak]))
"""


@dataclass
class Setting:
    """`scale` shrinks the generated models. `deadline` is when the whole run should end."""

    folder: Path
    names: list[str]
    scale: float
    deadline: float

    def models(self, suffix):
        paths = (self.folder / name / f"model{suffix}" for name in self.names)
        return [path for path in paths if path.exists()]

    def scratch(self):
        """On the corpus's disk, since the system's temporary folder may be memory."""
        return TemporaryDirectory(prefix="scratch-", dir=self.folder)

    def seconds_left(self):
        return self.deadline - time.time()


def command(*arguments):
    return [sys.executable, "-m", "rewritelang", *arguments]


def script(code, *arguments):
    return [sys.executable, "-c", code, *arguments]


def measure(commands, output_folder=None, examine=None, limits=None, rounds=None):
    """The fastest run of each named process; `failure` may be set.

    They take turns, so that a slow spell of the machine hits all alike. Unless `rounds` is given, a
    process drops out once it has used a few seconds, its slowest run aside: on a virtual machine,
    memory that is touched anew can cost more than the work. `examine(name)` describes its output.
    """
    runs, notes = {name: [] for name in commands}, {name: {} for name in commands}
    for _ in range(rounds or _MOST_REPEATS):
        for name, arguments in commands.items():
            spent = sum(sorted(run["seconds"] for run in runs[name])[:-1])
            has_failed = notes[name] and not runs[name]
            if has_failed or (not rounds and spent >= _REPEAT_SECONDS):
                continue
            run = _run_once(arguments, output_folder, (limits or {}).get(name, LONGEST_PROCESS))
            if "failure" in run:
                runs[name], notes[name] = [], run
                continue
            if examine and not runs[name]:
                notes[name] = examine(name)
            runs[name].append(run)
    return {
        name: min(runs[name], key=lambda run: run["seconds"], default={}) | notes[name]
        for name in commands
    }


def _run_once(arguments, output_folder, limit):
    for file in output_folder.iterdir() if output_folder else ():
        file.unlink()
    launch = script(_LAUNCHER, str(limit), *map(str, arguments))
    done = subprocess.run(launch, capture_output=True, text=True, errors="replace")
    failure, seconds, peak = json.loads(done.stdout)
    if failure:
        return {"failure": failure, "why": done.stderr.strip()[-300:]}
    return {"seconds": seconds, "peak_mb": peak}


def seconds_of(work, clock=time.perf_counter):
    start = clock()
    work()
    return clock() - start


def speedups(original, others, seconds, clock=time.perf_counter):
    """For each of `others`, the median of paired ratios to `original`, and its standard error."""
    runs = [original, *others]
    for run in runs:
        run()
    end = time.perf_counter() + seconds
    rounds = []
    while True:
        # The order rotates, so that none always finds the caches as the same other left them.
        order = np.roll(range(len(runs)), len(rounds))
        rounds.append({int(place): seconds_of(runs[place], clock) for place in order})
        if len(rounds) < _LEAST_ROUNDS:
            continue
        found = [_median([r[0] / r[place] for r in rounds]) for place in range(1, len(runs))]
        is_settled = len(rounds) >= 2 * _LEAST_ROUNDS and all(
            each["noise"] <= _WANTED_NOISE for each in found
        )
        if is_settled or time.perf_counter() > end:
            milliseconds = 1000 * statistics.median(r[0] for r in rounds)
            return [each | {"original_ms": milliseconds, "rounds": len(rounds)} for each in found]


def _median(ratios):
    middle = statistics.median(ratios)
    deviation = statistics.median(abs(ratio - middle) for ratio in ratios)
    # For normal noise, sigma is 1.48 such deviations, and a median errs 1.25 times as a mean does.
    return {"speedup": middle, "noise": 1.48 * 1.25 * deviation / math.sqrt(len(ratios))}


def judge(run, cases):
    """Whether `run` gives the expected outputs for each (inputs, outputs)."""
    try:
        error = float(np.max([_worst_error(run(feeds), expected) for feeds, expected in cases]))
    except Exception as failure:  # the runtimes' errors have no common base
        return {"failure": "invalid", "why": str(failure)[:300]}
    return {"error": error} | ({} if error < _TOLERANCE else {"failure": f"off by {error:.1%}"})


def _worst_error(found, expected):
    """The largest difference, relative to the largest magnitude in the same output."""
    if [(a.shape, a.dtype) for a in found] != [(a.shape, a.dtype) for a in expected]:
        return math.inf
    return np.max([np.abs(a - b).max() / (np.abs(b).max() or 1) for a, b in zip(found, expected)])


def bytes_in(folder, pattern="*"):
    return sum(map(os.path.getsize, folder.glob(pattern)))
