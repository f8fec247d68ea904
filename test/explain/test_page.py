"""The HTML page, in a real browser."""

from itertools import combinations

import pytest
from support import control_flow
from support.browser import CHROMIUM, Browser
from support.graphs import graph
from support.named_models import INPUT, NAMES, OUTPUT, chain, hostile_model
from support.recurrences import layer

import rocfuse
from rocfuse.explain import html
from rocfuse.explain.records import read_report

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def small():
    return rocfuse.compile(hostile_model()).report()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. The page must then raise nothing, and ask for nothing."""
    path = tmp_path / "page.html"

    def opened(report):
        html.write(path, read_report(report), NAMES[0])
        browser.open(path)

    yield opened
    assert browser.complaints() == []
    requests = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert requests - {"data:,"} == {path.as_uri()}


def test_names_stay_text(browser, show, small):
    show(small)
    assert browser.evaluate("document.title").startswith(NAMES[0])
    for number, name in enumerate(NAMES):
        browser.click(".contents .op", number)
        assert name in browser.evaluate("document.querySelector('#details').textContent")
    browser.click(".op.input")
    assert INPUT in browser.text("#details h2")
    browser.click(".op.output")
    assert OUTPUT in browser.text("#details h2")
    for tab in range(5):
        browser.click("nav a", tab)
    assert browser.evaluate("[window.broken, document.images.length]") == [None, 0]


def test_a_click_gives_the_reason_or_the_kernel(browser, show, small):
    show(small)
    [edge], launch = small["unfused"], small["launches"][1]
    point = browser.evaluate(
        "(path => DOMPoint.fromPoint(path.getPointAtLength(path.getTotalLength() / 3))"
        ".matrixTransform(path.getScreenCTM()).toJSON())(document.querySelector('.unfused path'))"
    )
    browser.drag(*[(point["x"], point["y"])] * 2)
    assert edge["explanation"] in browser.text("#details")

    box = browser.rectangles(".box")[1]
    browser.drag(*[(box["x"] + 5, box["y"] + 12)] * 2)
    details = browser.text("#details")
    assert small["kernels"][launch["kernel"]]["perf_config"] in details
    assert all(id in details for id in launch["source_ops"])


def test_a_recurrences_steps_are_one_box_with_the_reason(browser, show):
    show(rocfuse.compile(layer(steps=40, hidden=4, peepholes=True)[0]).report())
    _, steps, _ = browser.rectangles(".box")
    browser.drag(*[(steps["x"] + 5, steps["y"] + 12)] * 2)
    assert "\u00d741" in browser.text("#details h2")
    assert "it has peepholes" in browser.text("#details")


def test_the_tables_and_the_roofline_lead_to_kernels(browser, show, small):
    show(small)
    first, second = small["kernels"]
    browser.click("nav a[href='#roofline']")
    assert "modelled" in browser.text("figure")
    browser.click("#plot circle", 0)
    assert first in browser.text("#details h2")
    browser.click("nav a[href='#kernels']")
    browser.click("tbody .link", 1)
    assert second in browser.text("#details h2")
    assert browser.rectangles(".box.selected")[0]["width"] > 0


def test_dragging_pans_and_the_wheel_zooms_about_the_pointer(browser, show, small):
    show(small)
    before = browser.rectangles(".box")[0]
    browser.drag((100, 300), (160, 340))
    moved = browser.rectangles(".box")[0]
    assert (moved["x"] - before["x"], moved["y"] - before["y"]) == pytest.approx((60, 40), abs=0.1)
    browser.mouse("Wheel", moved["x"], moved["y"], deltaX=0, deltaY=-200)
    zoomed = browser.rectangles(".box")[0]
    assert zoomed["width"] > 1.5 * moved["width"]
    assert (zoomed["x"], zoomed["y"]) == pytest.approx((moved["x"], moved["y"]), abs=2)


def test_copies_aliases_and_empty_tensors_are_drawn(browser, show):
    def body(b, x, empty):
        return [x, b.reshape(b.op("hip.exp", b.reshape(x, (16,))), (2, 8)), b.op("hip.neg", empty)]

    report = rocfuse.compile(graph(body, "4x4xf32", "0xf32"), fusion="none").report()
    show(report)
    assert len(browser.rectangles(".op")) == 2 + len(report["graph"]["ops"]) + 3
    assert len(browser.rectangles(".box")) == 2


def residual_layers(b, x, w, mask):
    for _ in range(125):
        y = b.op("hip.add", b.op("hip.matmul", x, w), mask)
        y = b.op("hip.matmul", b.op("rocfuse.softmax", y, axis=0), x)
        x = b.op("hip.tanh", b.op("hip.add", x, b.op("hip.mul", y, b.op("hip.sigmoid", y))))
    return x


def overlap(a, b):
    return min(a["right"], b["right"]) > max(a["left"], b["left"]) and (
        min(a["bottom"], b["bottom"]) > max(a["top"], b["top"])
    )


def readable_texts(browser):
    """The labels in the graph. Each must be inside the window, and large enough to read."""
    [canvas], labels = browser.rectangles("#canvas"), browser.rectangles("#canvas text")
    assert all(overlap(x, canvas) and x["height"] >= 8 for x in labels if x["width"])
    return browser.evaluate(
        "[...document.querySelectorAll('#canvas text')].map(x => x.textContent)"
    )


def test_layers_open_folded_and_their_names_stay_text(browser, show):
    scope = NAMES[1]
    names = [f"/{scope}.{n}/{x}/MatMul" for n in range(9) for x in ("up", "down")]
    # The last launch is in the first one's scope, so the cards form a cycle.
    show(rocfuse.compile(chain("/ends/MatMul", *names, "/ends/MatMul_1")).report())
    assert "weights\n5.0 KiB" in browser.text("#totals")
    assert {"18 launches", "4.5 KiB"} <= set(readable_texts(browser))
    assert f"{scope}.* \u00d79\t90%\t4.5 KiB" in browser.text(".outline")

    browser.click(".card.repeat")
    assert readable_texts(browser).count("2 launches") == 9
    browser.click(".card", 4)
    assert {"matmul.9", "matmul.10"} <= set(readable_texts(browser))
    assert browser.text("#trail li:last-child") == f"{scope}.4"
    browser.click(".neighbour", 1)
    assert browser.text("#trail li:last-child") == f"{scope}.5"
    browser.click("#trail .link")
    assert len(browser.rectangles(".card.repeat")) == 1
    assert browser.evaluate("[window.broken, document.images.length]") == [None, 0]


def test_a_loop_opens_into_its_branches_and_the_stages_are_listed(browser, show):
    show(rocfuse.compile(control_flow.growing()[0]).report())
    assert "4 launches, stages 1\u20134" in readable_texts(browser)
    browser.click(".card.loop")
    assert {"then", "else"} <= set(readable_texts(browser))
    browser.click("nav a[href='#stages']")
    assert "stage 2, else stage 3" in browser.text("[data-tab=stages]")
    browser.click("[data-tab=stages] .link", 3)
    assert browser.text("#trail li:last-child") == "else"
    assert len(browser.rectangles(".box.selected")) == 1


def test_a_thousand_ops_fit_the_window_and_can_be_found(browser, show):
    report = rocfuse.compile(graph(residual_layers, "32x32xf32", "32x32xf32", "32xf32")).report()
    assert len(report["graph"]["ops"]) == 1000
    show(report)
    assert [text for text in readable_texts(browser) if text.startswith("block")] == [
        "block \u00d7125"
    ]
    browser.click("#unfold")
    [canvas], boxes = browser.rectangles("#canvas"), browser.rectangles(".box")
    spots = browser.rectangles(".op > rect")
    assert (len(boxes), len(spots)) == (len(report["launches"]), 1004)
    assert all(overlap(spot, canvas) for spot in spots)
    assert not any(overlap(*pair) for shapes in (boxes, spots) for pair in combinations(shapes, 2))
    assert (
        sum(box["width"] * box["height"] for box in boxes) > canvas["width"] * canvas["height"] / 6
    )

    browser.click("#unfold")
    browser.click("#search")
    browser.type("softmax.12", then="Enter")
    assert browser.text("#matches") == "1 of 6"
    assert browser.text("#details h2 .link") == "softmax.12"
    [found] = browser.rectangles(".op.selected")
    assert overlap(found, canvas)
    assert found["height"] > 25
