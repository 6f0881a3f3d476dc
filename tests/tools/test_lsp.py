"""Talks to the server as an editor does: JSON-RPC over the pipes of a subprocess."""

import itertools
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import rewritelang.tools.lsp
from rewritelang.errors import InputError

ROOT = Path(__file__).parents[2]
CURSOR = "‸"
RULE = """\
from "std/patterns.rw" import squared
pattern twice(v) = v + v

rule other(hidden):
    -(-hidden) -> hidden

rule mine(x: float[N, 4], gain: const = 1):
    let scale = gain * 2
"""


class Editor:
    def __init__(self, **capabilities):
        command = [sys.executable, "-c", "from rewritelang.tools.lsp import serve; serve()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=ROOT, **pipes)
        self.watchdog = threading.Timer(120, self.process.kill)
        self.watchdog.start()
        self.serials = itertools.count(1)
        self.offer = self.request("initialize", capabilities=capabilities)["capabilities"]
        self.notify("initialized")

    def notify(self, method, serial=None, **params):
        message = {"jsonrpc": "2.0", "method": method, "params": params or None}
        body = json.dumps(message | ({"id": serial} if serial else {})).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def receive(self):
        headers = dict(line.split(b": ") for line in iter(self.process.stdout.readline, b"\r\n"))
        return json.loads(self.process.stdout.read(int(headers[b"Content-Length"])))

    def request(self, method, **params):
        self.notify(method, serial := next(self.serials), **params)
        answer = self.receive()
        assert answer["id"] == serial and "error" not in answer, answer
        return answer["result"]

    def diagnostics(self):
        message = self.receive()
        assert message["method"] == "textDocument/publishDiagnostics", message
        return message["params"]["diagnostics"]

    def open(self, text, uri="untitled:rules"):
        self.document = {"uri": uri}
        item = {**self.document, "languageId": "rewritelang", "version": 1, "text": text}
        self.notify("textDocument/didOpen", textDocument=item)
        return self.diagnostics()

    def ask(self, method, text):
        before = text[: text.index(CURSOR)].split("\n")
        position = {"line": len(before) - 1, "character": len(before[-1].encode("utf-16-le")) // 2}
        self.open(text.replace(CURSOR, ""))
        return self.request(f"textDocument/{method}", textDocument=self.document, position=position)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.notify("shutdown", next(self.serials))
            self.notify("exit")
            self.process.communicate()
        finally:
            self.watchdog.cancel()
            self.process.kill()


@pytest.fixture(scope="module")
def editor():
    with Editor() as editor:
        yield editor


def place(diagnostic):
    start, end = diagnostic["range"]["start"], diagnostic["range"]["end"]
    return start["line"], start["character"], end["character"]


def test_diagnostics_follow_the_typing(editor):
    (mistake,) = editor.open("rule r(x):\r\n    rellu(x) -> x\r\n")
    assert place(mistake) == (1, 4, 9) and "did you mean 'relu'" in mistake["message"]
    mended = {"text": "rule r(x):\n    relu(relu(x)) -> relu(x)\n"}
    document = {**editor.document, "version": 2}
    editor.notify("textDocument/didChange", textDocument=document, contentChanges=[mended])
    assert editor.diagnostics() == []


ASTRAL = '# a\u2028b\x0cc\nrule r(x):\n    call("😀é", y, x) -> x\n'


def test_positions_count_utf16_units(editor):
    (mistake,) = editor.open(ASTRAL)
    assert place(mistake) == (2, 16, 17)
    found = editor.ask("hover", f'rule r(x: f16):\n    call("😀😀", {CURSOR}x) -> x\n')
    assert "x: f16" in found["contents"]["value"] and place(found) == (1, 17, 18)


def test_positions_count_bytes_for_an_editor_that_asks():
    with Editor(general={"positionEncodings": ["utf-8"]}) as editor:
        assert editor.offer["positionEncoding"] == "utf-8"
        assert list(map(place, editor.open(ASTRAL))) == [(2, 19, 20)]
    assert editor.process.returncode == 0


def test_a_misspelt_native_operator_is_marked(editor):
    (mistake,) = editor.open("rule r(x):\n    onnx.Rellu(x) -> x\n")
    assert place(mistake) == (1, 4, 14) and "Relu" in mistake["message"]


def test_a_mistake_in_an_imported_file_shows_at_the_import(tmp_path):
    (tmp_path / "my parts.rw").write_text("pattern p(x) = rellu(x)\n")
    text = '# rules\nfrom "my parts.rw" import p\nrule r(x):\n    -p(x) -> x\n'
    with Editor() as editor:
        (mistake,) = editor.open(text, (tmp_path / "my rules.rw").as_uri())
        assert place(mistake)[0] == 1 and "my parts.rw:1:16" in mistake["message"]
        (tmp_path / "my parts.rw").write_text("pattern p(x) = relu(x)\n")
        editor.notify("textDocument/didSave", textDocument=editor.document)
        assert editor.diagnostics() == []


@pytest.mark.parametrize(
    ("typed", "offered", "withheld"),
    [
        ("    sof‸", "softmax x gain N scale squared twice broadcasts_to assume", "hidden rule"),
        ("    mean(x, ‸", "axes= keepdim= x", "assume eps="),
        ("    layer_norm(mean(x), e‸) -> x", "eps=", "keepdim="),
        ("    (t := x * x) + ‸", "t opset", "a="),
        ("    where x.‸", "shape rank dtype", "relu x"),
        ("    onnx.Re‸", "Relu ReduceMean", "relu shape"),
        ("    onnx.Gemm(x, ‸", "transB= alpha=", "eps="),
        ("    assume rounding, ‸", "finite close trusted", "relu"),
        ("    com.microsoft.‸", "MatMulNBits NhwcConv", "shape"),
        ("    com.microsoft.NhwcConv(x, ‸", "pads= group= x", "eps="),
        ("    allow ‸", "growth", "relu"),
        ("    concat([ea‸", "each", "rule"),
        ("rule next(ys: each ‸", "const float integer", "relu"),
        ("    phase ‸", "fuse lower", "relu"),
        ("    example x: ‸", "f32 const", "relu"),
        ("rule next(y: const ‸", "float i64", "relu"),
        ("r‸", "rule pattern from", "relu let"),
        ("    # rel‸", "", "relu"),
        ('    call("rel‸', "", "relu"),
    ],
)
def test_completion(editor, typed, offered, withheld):
    labels = {item["label"] for item in editor.ask("completion", f"{RULE}{typed}\n")}
    assert labels >= set(offered.split()) and not labels & set(withheld.split())


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("    rms_‸norm(x) -> x", "rms_norm(x, weight = None, axis: axis = -1"),
        ("    rms_norm(x, ‸eps=1) -> x", "Unit mean square"),
        ("    x ‸@ x -> x", "as in NumPy"),
        ("    squ‸ared(x) -> x", "pattern squared(x) = "),
        ("    x * g‸ain -> x", "gain: const = 1"),
        ("    -x -> sc‸ale", "let scale = gain * 2"),
        ("    where ‸holds(f32, f16)", "holds(wide, narrow)"),
        ("    where x.‸shape == [1]", "list of its sizes"),
        ("    ‸where (x.rank > 1)", "A guard"),
        ("    ‸where(x, x, x) -> x", "where(condition, a, b)"),
        ("    -x -> com.microsoft.Ge‸lu(x)", "(x: float) = gelu(x)"),
        ("    -x -> com.microsoft.QuickGelu(x, ‸alpha=2)", "alpha: number = 1.702"),
        ("    ea‸ch relu(x) -> x", "any number of roots"),
        ("    assume ‸rounding", "up to rounding"),
    ],
)
def test_hover(editor, typed, says):
    assert says in editor.ask("hover", f"{RULE}{typed}\n")["contents"]["value"]


def test_nothing_is_said_of_a_comment_or_beyond_the_end(editor):
    assert editor.ask("hover", f"{RULE}    # re‸lu(x)\n") is None
    beyond = {"line": 99, "character": 99}
    assert not editor.request("textDocument/hover", textDocument=editor.document, position=beyond)


def test_formatting(editor):
    def edits(text):
        editor.open(text)
        options = {"tabSize": 2, "insertSpaces": True}
        return editor.request(
            "textDocument/formatting", textDocument=editor.document, options=options
        )

    (edit,) = edits("rule r( x ):\n  x*1->x # 😀")
    assert edit["newText"] == "rule r(x):\n    x * 1 -> x  # 😀\n"
    assert edit["range"]["end"] == {"line": 1, "character": 13}
    assert edits(edit["newText"]) == []
    assert edits("rule r(x:\n") is None


def test_without_pygls_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygls", None)
    with pytest.raises(InputError, match=r"rewritelang\[lsp\]"):
        rewritelang.tools.lsp.serve()
