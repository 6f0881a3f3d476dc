"""What `--expect` and `--forbid` demand of a result. A misspelt name never passes in silence."""

from collections.abc import Iterator, Mapping, Sequence

from rewritelang.api.rules import Rules
from rewritelang.errors import InputError, suggestion
from rewritelang.ir.backend import Backend
from rewritelang.ir.ops import OPS
from rewritelang.rewrite.sites import Site, all_nodes
from rewritelang.rewrite.wording import counted


class ExpectedRule:
    def __init__(self, text: str, rules: Rules) -> None:
        self._name, sign, count = text.partition("=")
        if sign and not count.isdecimal():
            raise InputError(f"--expect takes RULE or RULE=N, not '{text}'")
        self._count = int(count) if sign else None
        self._names = rules.select(self._name).names

    def failures(self, counts: Mapping[str, int]) -> Iterator[str]:
        fired = sum(counts.get(name, 0) for name in self._names)
        if self._count is None and not fired:
            yield f"rule '{self._name}' never fired; `explain` tells why"
        elif self._count not in (None, fired):
            yield f"rule '{self._name}' fired {counted(fired, 'time')}, not {self._count}"


class ForbiddenOperators:
    def __init__(self, names: Sequence[str], backend: Backend) -> None:
        self._names = names
        self._backend = backend
        for name in names:
            if name not in OPS:
                self._check_native(name)

    def _check_native(self, name: str) -> None:
        # Imported late, since it brings in the fuzzer.
        from rewritelang.tools.natives import backend_of, native_operators, native_parameters

        backend = self._backend
        kinds = {node.kind for _, node in all_nodes(backend)}
        present = {each for kind in kinds for each in backend.native_names(kind)}
        is_ours = backend_of(name) == backend.name
        may_exist = native_parameters(backend.name, name) is not None if is_ours else "." in name
        if name not in present and not may_exist:
            known = [*OPS, *present, *native_operators(backend.name)]
            raise InputError(f"--forbid: there is no operator '{name}'{suggestion(name, known)}")

    def failures(self) -> Iterator[str]:
        for name in self._names:
            left = [
                node
                for _, node in all_nodes(self._backend)
                if (node.op and node.op.name == name)
                or name in self._backend.native_names(node.kind)
            ]
            if left:
                first = Site.of(self._backend, left[0])
                yield f"'{name}' remains at {counted(len(left), 'node')}, first at {first}"
