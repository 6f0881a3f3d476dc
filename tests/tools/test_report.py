import gc
import itertools
import json
from html.parser import HTMLParser

from rewritelang.backends import open_model
from rewritelang.check.verdicts import Verdict
from rewritelang.ir import Node, Value
from rewritelang.lang.compile.loader import rules_from_text
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.run import Options
from rewritelang.tools.report.page import page as html_of
from rewritelang.tools.report.page import write_page
from rewritelang.tools.report.record import MOST_SITES, Recorder
from tests.tools.models import fx_norm, onnx_model, opened

HOSTILE = "</svg><script>alert(1)</script><img src=x>"
NORM = """\
rule fuse_norm(x, w, eps: number):
    w * (x * rsqrt(mean(x ** 2, -1, True) + eps)) -> rms_norm(x, w, -1, eps)
"""
NEGATIONS = "rule twice(x):\n    -(-x) -> x\n"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def recorded(backend, text):
    recorder = Recorder(backend)
    rewrite(backend, rules_from_text(text), Options(observe=recorder))
    return recorder


def test_counts_sites_and_drawings(tmp_path):
    report = recorded(fx_norm(), NORM).report("norm.pt2", Verdict.VERIFIED, "equal on 2 input sets")
    (rule,) = json.loads(json.dumps(report.to_json()))["rules"]
    assert report.before["aten.mul.Tensor"] == 2 and report.after["aten.rms_norm.default"] == 1
    assert rule["count"] == 1 and "models.py" in rule["sites"][0]["location"]
    assert {box["title"] for box in rule["before"]} >= {"rsqrt", "mean", "2", "1e-05"}
    assert [box["title"] for box in rule["after"] if box["role"] == "added"] == ["rms_norm"]
    write_page(report, tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert [tag for tag, _ in page.tags].count("svg") == 2
    assert "Verified" in page.text and "equal on 2 input sets" in page.text


def test_boxes_never_overlap():
    html = html_of(recorded(fx_norm(), NORM).report("norm"))
    tags = Page(html[html.index("<svg") : html.index("</svg>")]).tags
    places = [attrs["transform"][10:-1].split() for tag, attrs in tags if tag == "g"]
    widths = [int(attrs["width"]) for tag, attrs in tags if tag == "rect"]
    boxes = [(int(y), int(x), width) for (x, y), width in zip(places, widths, strict=True)]
    assert len(boxes) > 8
    for (row, x, width), (other_row, other_x, other) in itertools.combinations(boxes, 2):
        assert row != other_row or abs(x - other_x) > (width + other) / 2


def test_names_stay_text_and_nothing_is_fetched():
    model = onnx_model("(float[N] x) => (float[N] y)", "a = my.domain.Op(x) y = Neg(a)")
    model.graph.node[0].op_type = model.graph.node[1].name = HOSTILE
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    rule = (
        f'rule r(x):\n    "{HOSTILE}"\n    -call("my.domain.{HOSTILE}", x) -> x\n    assume trusted'
    )
    page = Page(html_of(recorded(open_model(model), rule).report(HOSTILE, Verdict.FAILED, HOSTILE)))
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link"}
    assert not any({"src", "href"} & attrs.keys() for _, attrs in page.tags)
    assert page.text.count(HOSTILE) >= 8 and "Verification failed" in page.text


def test_a_long_run_keeps_little_and_no_node():
    count = 4 * MOST_SITES
    body = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(count))
    backend = opened("(float[2] v0) => (float[2] y)", f"{body} y = Relu(v{count})")
    report = recorded(backend, NEGATIONS).report("chain")
    assert (report.rules[0].count, len(report.rules[0].sites)) == (count // 2, MOST_SITES)
    assert f"The first {MOST_SITES} of {count // 2} sites" in html_of(report)
    held = [report]
    for item in held:
        assert not isinstance(item, Node | Value)
        held += [each for each in gc.get_referents(item) if not isinstance(each, type)]


def test_a_run_in_which_nothing_fired():
    backend = opened("(float[2] x) => (float[2] y)", "y = Relu(x)")
    text = Page(html_of(recorded(backend, NEGATIONS).report("m"))).text
    assert "No rule fired" in text and "Not verified" in text
