"""The page, in a real browser."""

import copy
import re

import pytest

import ipu_dynamo
from ipu_dynamo.report import Report
from tests.report.browser import open_browser


@pytest.fixture(scope="module")
def browser():
    browser = open_browser()
    yield browser
    browser.quit()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and checks afterwards that the console stayed empty."""

    def show(report):
        report.save(tmp_path / "report.html")
        browser.get((tmp_path / "report.html").as_uri())

    yield show
    assert browser.get_log("browser") == []


def find(browser, selector):
    return browser.find_element("css selector", selector)


def column(browser, number):
    script = "return [...document.querySelectorAll(arguments[0])].map((cell) => cell.textContent)"
    return browser.execute_script(script, f"#kernels td:nth-child({number})")


def sort_by(browser, number):
    find(browser, f"#kernels th:nth-child({number}) button").click()


def test_the_table_sorts_and_filters(browser, show, recorded):
    show(recorded)
    kernels = recorded.report().data["programs"][0]["kernels"]
    by_time = sorted(range(len(kernels)), key=lambda row: -kernels[row]["measured_seconds"])
    assert column(browser, 1) == [str(row + 1) for row in by_time]

    cycles = sorted(kernel["estimated_cycles"] for kernel in kernels if kernel["estimated_cycles"] is not None)
    for order in (cycles[::-1], cycles):
        sort_by(browser, 10)
        assert column(browser, 10)[: len(cycles)] == [f"{count:,}" for count in order]

    find(browser, "#filter").send_keys("host call")
    assert column(browser, 2) == ["host call"]


def test_measured_and_estimated_figures_look_different(browser, show, recorded):
    show(recorded)
    assert find(browser, "#estimated-figures b").text == "fits"
    assert find(browser, "#target").text == "2 \N{MULTIPLICATION SIGN} GC200 IPU"
    measured, estimated = (find(browser, f"#kernels td.{origin}") for origin in ("measured", "estimated"))
    for style in ("color", "font-style"):
        assert measured.value_of_css_property(style) != estimated.value_of_css_property(style)


def test_the_charts_are_drawn_and_answer_the_pointer(browser, show, recorded):
    from selenium.webdriver import ActionChains

    show(recorded)
    for canvas, words in (("#schedule", "IPU 1: "), ("#chips canvas", "of 624 KiB"), ("#timeline", "Program 1")):
        chart = find(browser, canvas)
        inked = (
            "const c = arguments[0]; return c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"
        )
        assert browser.execute_script(inked, chart)
        ActionChains(browser).move_to_element_with_offset(chart, 0, -32).perform()
        assert words in find(browser, "#tooltip").text
    assert "Call 3 of 3" in find(browser, "#timeline-note").text
    find(browser, "#previous-call").click()
    assert "Call 2 of 3" in find(browser, "#timeline-note").text
    find(browser, "#all-calls").click()


def test_names_stay_text_and_nothing_is_fetched(browser, show, recorded, markup, tmp_path):
    show(recorded)
    assert markup in column(browser, 4)
    assert browser.find_elements("css selector", "img") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not re.search(r"https?://", (tmp_path / "report.html").read_text())


def test_ten_thousand_kernels_are_all_sorted_but_few_are_laid_out(browser, show, recorded):
    data = copy.deepcopy(recorded.report().data)
    large = copy.deepcopy(data["programs"][0])
    large["kernels"] = [large["kernels"][0] | {"estimated_cycles": row * 7919 % 10_000} for row in range(10_000)]
    large |= {"estimate": None, "why_no_estimate": "It is made up."}
    data["programs"].append(large)
    data["timeline"].append(data["timeline"][0] | {"program": 1, "kernels": [[row, row, 1] for row in range(10_000)]})
    show(Report(data))
    find(browser, "#program option:nth-child(2)").click()
    assert "It is made up." in find(browser, "#remarks").text
    sort_by(browser, 10)
    assert column(browser, 10) == [f"{count:,}" for count in range(9999, 9899, -1)]
    find(browser, "#more").click()
    assert len(column(browser, 10)) == 200


def test_an_empty_profile_says_so(browser, show):
    with ipu_dynamo.profile() as profile:
        pass
    show(profile)
    assert find(browser, "#empty").is_displayed()
