"""The page in real browsers."""

import re
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from axe_playwright_python.sync_playwright import Axe
from marionette_driver.marionette import Marionette
from playwright.sync_api import expect, sync_playwright

from support import write_samples
from zooquant.config.model import ModelConfig
from zooquant.config.sweep import Combination
from zooquant.report.accept import accept_results
from zooquant.report.dashboard import runs
from zooquant.report.diff import diff_runs

MODEL = '</script><img src=x onerror="throw 1"> & #?'
TENSOR = '<a href="x">t</a> %{x} $a$ &lt;'
MODULE = "backbone.stages.3.blocks.11.attention.projection"


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(browser):
    """Every test also checks that the page logs no error and requests no other resource."""
    context, errors = browser.new_context(viewport={"width": 1400, "height": 2400}), []
    context.set_default_timeout(120_000)
    page = context.new_page()
    expect.set_options(timeout=60_000)
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
    page.on("pageerror", errors.append)
    page.on("request", lambda request: re.search("^data:|/dashboard.html", request.url) or errors.append(request.url))

    def load(address=""):
        page.goto("about:blank")
        page.goto(Path("results/dashboard.html").resolve().as_uri() + address)
        return page

    yield load
    context.close()
    assert errors == []


@pytest.fixture
def history(reports):
    """Two runs, with a regression, a failed step, a removed row and two unchanged rows."""
    same = {"net10": reports.make_result(0.0001), "net9": reports.make_result(0.002)}
    good = reports.make_result(0.0001, tensor=TENSOR, file_bytes=1000)
    reports.write(same | {MODEL: good, "gone": same["net9"]}, label="<i>v1")
    settings = {"calibration": {"data": "d", "samples": 5}}
    worse = reports.make_result(0.001, 2, tensor=TENSOR, calibration_hash="other", file_bytes=1500, settings=settings)
    reports.write(results := same | {MODEL: worse, "broken": None})
    return results


def write_deployed_zoo(reports):
    """A model on two targets with every optional column, a sweep and an NNAPI spec, after a run without them."""
    reports.write({"net": reports.make_result(0.0001, tensor=TENSOR)}, label="v1")
    columns = {"verified": "LiteRT 2", "file_bytes": 2000, "npu_cycles": 12_000, "runtime_operators": ["CONV_2D"]}
    columns["cpu_fallbacks"] = [{"operator": "ERF", "tensor": "y", "reason": "no such operator on the NPU " * 4}]
    columns["suggestions"] = [{"config": "calibration: {a: b}", "tensors": [TENSOR], "gain_db": 7.5, "cost": "1 kB"}]
    net = reports.make_result(0.001, tensor=TENSOR, step_sqnr_db=[30, 20], step_stride=1, **columns)
    net["layers"][1] |= {"module": MODULE, "widening_gain_db": 7.5}
    results = {"net": net | {"row": {"files": ("results/models/a #1/model.tflite",)}}, "broken": None}
    results["other"] = reports.make_result(0.0001, settings={"targets": ["onnx"]}) | {
        "row": {"name": "net", "target": "onnx"}
    }
    for samples, noise, size in ((1, 0.004, 100), (2, 0.008, 200), (3, 0.001, 300), (4, 0.002, 300)):
        combination = Combination("tuned", {"calibration.samples": samples})
        result = reports.make_result(noise, file_bytes=size, npu_cycles=1000 - samples, model_hash="t")
        results[combination.name] = result | {"row": {"combination": combination}}
    cases = [{"case": "relaxed", "status": "pass", "operators": ["ADD"]}, {"case": "quant8", "status": "fail"}]
    spec_model = ModelConfig.parse({"model": "a.mod.py", "calibration": {"data": "d"}}, "spec")
    spec = {"accuracy": {"status": "fail", "stage": "run_specs", "message": "quant8 differs"}, "cases": cases}
    results["spec"] = spec | {"settings": {}, "row": {"target": "source", "model": spec_model}}
    reports.write(results)


def expect_models(page, names):
    expect(page.locator("#results tbody td:first-child")).to_have_text(names)


def test_the_overview_sorts_and_filters_through_its_address(history, open_page):
    page = open_page()
    expect(page.locator("h1")).to_have_text("2 of 4 rows did not pass")
    expect(page.locator("#attention .problem")).to_contain_text(["What changedcalibration data", "Stepconvert"])
    expect(page.locator("#notices p")).to_contain_text(["newbroken", "removedgone"])
    expect_models(page, [MODEL, "broken", "net10", "net9"])
    page.get_by_role("button", name="SQNR dB").click()
    expect_models(page, ["net9", MODEL, "net10", "broken"])
    page.get_by_label("Status", exact=True).select_option("regressed")
    expect_models(page, [MODEL])
    page.get_by_label("Status", exact=True).select_option("")
    page.locator("#results").get_by_role("button", name="Model").click()
    page.get_by_label("Filter").press_sequentially("NET")
    expect_models(page, ["net9", "net10"])
    page = open_page(page.evaluate("location.hash"))
    expect_models(page, ["net9", "net10"])
    expect(page.get_by_label("Filter")).to_have_value("NET")
    expect(page.locator("#trends b.worse")).to_have_text(re.compile(r"−\d+\.\d dB worse"))  # noqa: RUF001


def test_a_ctrl_click_opens_a_row_in_a_new_tab(history, open_page):
    page = open_page()
    for selector in ("a", "td:nth-child(4)"):
        with page.context.expect_page() as opened:
            page.locator("#results tbody tr").last.locator(selector).click(modifiers=["ControlOrMeta"])
        expect(opened.value.locator("h1 .name")).to_have_text("net9")
        assert page.evaluate("location.hash") == ""


def test_a_layer_has_an_address_and_is_reached_by_keyboard(history, open_page):
    page = open_page()
    page.locator("#results").get_by_role("link", name=MODEL).press("Enter")
    expect(page.locator("h1 .name")).to_have_text(MODEL)
    expect(page.locator(".js-plotly-plot")).to_have_count(4)
    expect(page.locator("#layers tbody td:nth-child(2)")).to_have_text([TENSOR, "x", "y"])
    panel = page.locator("#layer")
    expect(panel).to_contain_text(["int8 [1, 10] · range \u221212.8 to 12.7"])
    expect(panel.locator("dd")).to_contain_text([TENSOR, "dB on 32 samples", "xInput", "yErf"])
    page.locator("#layers tbody a").nth(1).press("Enter")
    expect(panel.locator("h2")).to_have_text("x")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    expect(panel.locator("h2")).to_have_text("y")
    page = open_page(page.evaluate("location.hash"))
    expect(panel.locator("h2")).to_have_text("y")
    page.locator(".chart .nsewdrag").first.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text(TENSOR)
    expect(page.locator(".card", has_text="Float fallbacks")).to_contain_text("Erf")
    expect(page.locator("#samples tbody tr")).to_have_count(10)
    assert page.locator("img, svg a, .chip i").count() == 0


def test_two_runs_compare_as_in_the_diff_command(history, open_page):
    page, text = open_page(), diff_runs(None, None)
    page.get_by_role("link", name="Compare runs").click()
    expect(page.locator("h1")).to_have_text(text.splitlines()[-1])
    expect(page.locator("#differences td:first-child")).to_have_text([MODEL, "broken", "gone"])
    cells = page.locator("table.figures tr", has_text=re.compile("^SQNR dB")).locator("td")
    expected = re.search(r"  sqnr_db +(\S+) +(\S+) +(\S+) +(.*)", text).groups()
    expect(cells).to_have_text(["SQNR dB", *(cell.replace("-", "\u2212") for cell in expected)])
    expect(page.locator("table.figures")).to_contain_text("File size1,0001,500+50.0 %")
    expect(page.locator("table.settings tbody tr")).to_have_text(
        ["calibration datacother", "calibration.samplesdefault5"]
    )
    expect(page.locator("#difference .legendtext")).to_contain_text(["run 1 (<i>v1)", "run 2"])
    last_time = pd.read_parquet("history").time.max()
    page = open_page(f"#before={last_time:%Y-%m-%d}&after=<i>v1")
    expect(page.locator("h1")).to_have_text("1 better, 1 added, 1 removed, 2 unchanged")


def test_old_results_compare_without_layers_once_the_page_is_full(reports, open_page, monkeypatch):
    monkeypatch.setattr(runs, "MAX_DETAILED_RESULT_COUNT", 0)
    monkeypatch.setattr(runs, "MIN_DETAILED_RESULTS_PER_ROW", 2)
    ids = [reports.write({"a": reports.make_result(noise)}).run.item() for noise in (0.003, 0.002, 0.001)]
    page = open_page(f"#before={ids[1]}")
    expect(page.locator("#difference")).to_contain_text(re.compile(r"\+6.02.*zooquant diff has them"))
    page.get_by_label("Before").select_option(ids[0])
    expect(page.locator("#difference")).to_contain_text("+9.54 to +9.54")


def test_an_accepted_regression_passes_and_keeps_its_cause(history, reports, open_page):
    accept_results()
    reports.write(history)
    page = open_page()
    expect(page.locator("h1")).to_have_text("1 of 4 rows did not pass")
    expect(page.locator("#accepted")).to_contain_text("What changedcalibration data, settings")
    expect(page.locator("#trends .js-plotly-plot")).to_have_count(1)
    counts = page.locator("#trends .chart").evaluate("chart => chart.data.map(trace => trace.y.at(-1))")
    assert counts == [3, 0, 1]
    page.locator("#accepted a").click()
    expect(page.locator("section.accepted")).to_contain_text(f"First layer to move{TENSOR}")


def test_deployment_advice_targets_and_cases(reports, open_page):
    write_deployed_zoo(reports)
    page = open_page("#model=net&target=tflite")
    expect(page.locator("#deployment")).to_contain_text(
        re.compile("LiteRT 2.*CONV_2D.*12 k.*Vela's estimate.*ERFyno such")
    )
    expect(page.locator("#deployment dd a")).to_have_attribute("href", "models/a%20%231/model.tflite")
    expect(page.locator("#layer")).to_contain_text(re.compile(rf"^{MODULE}.*\+7.5 dB.*1 kBcalibration: {{a: b}}"))
    head, tail = page.locator("#layers tbody .name").first.locator("span").all()
    assert [part.evaluate("part => part.scrollWidth > part.clientWidth") for part in (head, tail)] == [True, False]
    expect(page.get_by_role("img", name="SQNR at each step")).to_be_visible()
    page.get_by_role("link", name="Compare targets").click()
    expect(page.locator("#layers .legendtext")).to_have_text(["tflite", "onnx"])
    expect(page.locator("#layers tbody td:nth-child(2)")).to_have_text(["x", "conv", MODULE, "y"])
    page = open_page("#model=spec&target=source")
    expect(page.locator("#cases tbody tr")).to_have_text(["quant8fail", "relaxedpassADD"])


def test_a_sweep_marks_its_pareto_fronts_and_gives_config_lines(reports, open_page):
    write_deployed_zoo(reports)
    page = open_page()
    page.locator("#notices").get_by_role("link", name="tuned").click()
    expect(page.locator("#combinations td:first-child")).to_have_text(["3", "4", "1", "2"])
    expect(page.locator("#combinations td:last-child")).to_have_text(
        ["File size, NPU cycles", "NPU cycles", "File size", ""]
    )
    expect(page.get_by_role("img", name="SQNR, dB against File").locator(".annotation")).to_be_visible()
    page.locator(".chart").first.locator(".trace").nth(1).locator(".point").nth(1).click(force=True)
    expect(page.locator("#combination pre")).to_have_text("calibration:\n  samples: 2")


def test_every_view_is_accessible_in_both_themes_and_fits_a_narrow_window(reports, open_page):
    write_deployed_zoo(reports)
    page, axe = open_page(), Axe()
    page.set_viewport_size({"width": 360, "height": 4000})
    views = {
        "#model=net&target=tflite": "netregressed",
        "#model=spec&target=source": "specfail",
        "#model=net": "net",
        "#sweep=tuned": "tuned",
        "#before=v1": "1 worse, 7 added, 0 unchanged",
        "#model=absent": "Not in this report",
        "#": "3 of 8 rows did not pass",
    }
    for address, title in views.items():
        page.evaluate("address => location.hash = address", address)
        for is_dark in (True, False):
            page.get_by_role("switch", name="Dark theme").click()
            expect(page.locator("html")).to_have_css("color-scheme", "dark" if is_dark else "light")
            expect(page.locator("h1")).to_have_text(title)
            expect(page.locator(".chart:not(.js-plotly-plot)")).to_have_count(0)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, address
            results = axe.run(page, options={"runOnly": ["color-contrast"]} if is_dark else {})
            assert not results.violations_count, f"{address}: {results.generate_report()}"


def test_sample_images_are_shown_only_on_request(reports, open_page):
    Path("images").mkdir()
    image = np.zeros((1, 3, 16, 16), np.float32)
    image[:, 0] = 1
    samples = write_samples([{"x": image}], "images")
    worst_samples = [{"sample": str(samples.index.samples[0]), "sqnr_db": 3}]
    result = reports.make_result(worst_samples=worst_samples) | {"row": {"samples": "images/samples"}}
    for settings, count in (({}, 0), ({"sample_images": True}, 1)):
        reports.write({"a": result}, **settings)
        page = open_page("#model=a&target=tflite")
        expect(page.locator("#samples tbody tr")).to_have_count(1)
        assert page.locator("img").count() == count
    read_pixel = """async image => {
        await image.decode();
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        context.drawImage(image, 0, 0);
        return [...context.getImageData(0, 0, 1, 1).data];
    }"""
    assert page.locator("img").evaluate(read_pixel) == pytest.approx([255, 0, 0, 255], abs=3)


def test_a_first_run_with_more_rows_than_are_shown_at_once(reports, open_page):
    reports.write(dict.fromkeys(map(str, range(120)), reports.make_result(0.0001)))
    page = open_page()
    expect(page.locator("h1")).to_have_text("All 120 rows passed")
    page.get_by_role("button", name="Show all 120").click()
    expect(page.locator("#results tbody tr")).to_have_count(120)


def test_a_row_whose_history_is_damaged_shows_that_it_ran(reports, open_page):
    Path("history").mkdir()
    Path("history/broken.parquet").touch()
    reports.write({"a": reports.make_result(0.0001)})
    page = open_page()
    expect(page.locator(".key")).to_have_text("1 without a readable baseline")
    page.locator("#attention .problem").click()
    expect(page.locator("section.problem")).to_contain_text(re.compile("It ran.*history/broken.parquet"))


def test_every_view_renders_in_firefox(reports):
    """Playwright drives only its own build of Firefox, so this uses Mozilla's Marionette client."""
    if not (path := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("firefox is not on PATH")
    write_deployed_zoo(reports)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    firefox = Marionette(port=port, bin=path, headless=True, gecko_log="gecko.log", startup_timeout=120)
    with ExitStack() as stack:
        stack.callback(firefox.cleanup)
        firefox.start_session()
        firefox.timeout.implicit = 60
        firefox.set_window_rect(width=1400, height=2400)
        page_url = Path("results/dashboard.html").resolve().as_uri()
        for address, text in {
            "sort=Model": "3 of 8 rows did not pass",
            "model=net&target=tflite&layer=y": "Erf in float",
            "model=net": "Spread dB",
            "sweep=tuned": "File size, NPU cycles",
            "before=v1": "\u221220.00 to \u221220.00",
        }.items():
            firefox.navigate("about:blank")
            firefox.navigate(f"{page_url}#{address}")
            firefox.execute_script("arguments[0].scrollIntoView()", [firefox.find_element("css selector", ".chart")])
            firefox.find_element("css selector", ".chart .legendtext")
            assert text in firefox.find_element("tag name", "main").text
