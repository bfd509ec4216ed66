import json
import re
from contextlib import contextmanager
from threading import Thread
from urllib.request import urlopen

import numpy as np
import polars as pl
import pytest

from evenhand.privacy import GaussianNoise, LaplaceNoise, RandomizedResponse, Scheme, UniformNoise
from examples.form.server import FORM_DIRECTORY, make_server

EDGE_CASE_SCHEME = Scheme(
    {
        "__proto__": RandomizedResponse(["</script>", "`${x}`\u2028", 0, None], epsilon=1),
        "age": UniformNoise(range(17, 91), low=-30, high=30),
        "uneven": GaussianNoise([3, 0, 0.7], sigma=0.9),
        "kids": LaplaceNoise(range(6), epsilon=1),
    }
)
IMPORT = "const m = await import(URL.createObjectURL(new Blob([source], {type: 'text/javascript'})));"


def test_module_is_small_and_escapes_markup():
    module = EDGE_CASE_SCHEME.to_js()
    assert len(module) < 80_000 and module.isascii() and "</script" not in module


@contextmanager
def run_server(output):
    with make_server(output) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def post_report(address, report):
    with urlopen(address + "reports", json.dumps(report).encode()) as response:
        return response.status


def test_report_is_stored_once_across_restarts(tmp_path):
    report = {"receipt": "ab" * 16, "sex_randomized": "Male", "age_randomized": 31.0}
    for _ in range(2):
        with run_server(tmp_path / "reports.csv") as address:
            assert [post_report(address, report), post_report(address, report)] == [200, 200]
    assert pl.read_csv(tmp_path / "reports.csv").to_dicts() == [report]


def test_server_rejects_file_with_other_columns(tmp_path):
    (tmp_path / "reports.csv").write_text("sex_randomized,age_randomized\nMale,31\n")
    with pytest.raises(SystemExit, match="Name a new file"):
        make_server(tmp_path / "reports.csv")


def test_query_string_is_ignored(tmp_path):
    with run_server(tmp_path / "reports.csv") as address, urlopen(address + "?x=1") as response:
        assert response.read() == (FORM_DIRECTORY / "index.html").read_bytes()


@pytest.fixture
def page(browser, tmp_path):
    with run_server(tmp_path / "reports.csv") as address, browser.new_context() as context:
        context.set_default_timeout(10_000)
        page = context.new_page()
        page.goto(address)
        yield page


@pytest.fixture
def request_bodies(page):
    """The bodies of the POST requests from all tabs."""
    bodies = []
    page.context.on("request", lambda request: request.method == "POST" and bodies.append(request.post_data))
    return bodies


@pytest.fixture
def read_reports(tmp_path):
    return lambda: pl.read_csv(tmp_path / "reports.csv", schema_overrides={"receipt": pl.String}).to_dicts()


def fill_form(page):
    page.select_option("#sex", "Female")
    page.fill("#age", "47")


def submit_form(page):
    fill_form(page)
    page.click("#send")


def wait_for_confirmation(page):
    page.get_by_text("Thank you").wait_for()


def read_browser_state(page):
    return page.evaluate("""async () => (await import("./state.js")).updateState(() => {})""")


@pytest.mark.services
def test_only_the_report_is_sent(page, read_reports):
    fill_form(page)
    # With the random bytes all ones the last report is drawn, so it cannot equal the answer by chance.
    page.evaluate("() => { crypto.getRandomValues = (array) => array.fill(0xffffffff); }")
    requests = []
    page.on("request", lambda request: requests.append(request))
    page.click("#send")
    wait_for_confirmation(page)

    expected_report = {
        f"{name}_randomized": m.reports[-1] for name, m in Scheme.load(FORM_DIRECTORY / "scheme.toml").items()
    }
    expected_report["receipt"] = read_browser_state(page)["receipt"]
    (request,) = requests
    assert (request.url, request.post_data_json) == (page.url + "reports", expected_report)
    assert "cookie" not in request.all_headers() and "Female" not in json.dumps(request.all_headers())
    assert read_reports() == [expected_report]
    assert "{" not in page.inner_text("#status")


@pytest.mark.services
def test_retry_sends_same_report(page, request_bodies, read_reports):
    page.route("**/reports", lambda route: route.abort(), times=1)
    submit_form(page)
    page.get_by_text("not known to have arrived").wait_for()
    page.click("#retry")
    wait_for_confirmation(page)
    assert request_bodies == request_bodies[:1] * 2 and read_reports() == [json.loads(request_bodies[0])]
    assert page.is_disabled("#send")


@pytest.mark.services
@pytest.mark.parametrize("reply", ["slow", "lost"])
def test_reload_before_response_stores_one_report(page, request_bodies, read_reports, reply):
    delivered = []

    def forward_request_only(route):
        delivered.append(route.fetch().status)
        if reply == "lost":
            route.abort()

    page.route("**/reports", forward_request_only, times=1)
    submit_form(page)
    while not delivered:
        page.wait_for_timeout(10)
    assert len(read_reports()) == 1
    page.reload()
    wait_for_confirmation(page)
    assert request_bodies == request_bodies[:1] * 2 and read_reports() == [json.loads(request_bodies[0])]


@pytest.mark.services
def test_two_tabs_store_one_report(page, request_bodies, read_reports):
    # Disable messages between tabs, to simulate simultaneous submissions.
    page.context.add_init_script("BroadcastChannel.prototype.postMessage = () => {};")
    page.reload()
    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    for tab in (page, other_tab):
        fill_form(tab)
    for tab in (page, other_tab):
        tab.click("#send")
    for tab in (page, other_tab):
        wait_for_confirmation(tab)
    assert len(set(request_bodies)) == 1 and read_reports() == [json.loads(request_bodies[0])]


@pytest.mark.services
@pytest.mark.parametrize("first_arrives", [True, False])
def test_next_respondent_sees_no_previous_answers(page, request_bodies, read_reports, first_arrives):
    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    fill_form(other_tab)
    initial_text = page.inner_text("body")
    if not first_arrives:
        page.route("**/reports", lambda route: route.abort(), times=1)
    submit_form(page)
    for tab in (page, other_tab):
        tab.get_by_text("Thank you" if first_arrives else "not known to have arrived").wait_for()
        assert (tab.input_value("#sex"), tab.input_value("#age")) == ("", "")
        assert not re.search(r"\d|male", tab.inner_text("#status"), re.IGNORECASE)

    page.click("#next")
    page.locator("#send:enabled").wait_for()
    assert page.inner_text("body") == initial_text
    submit_form(page)
    wait_for_confirmation(page)
    assert len(read_reports()) == len(set(request_bodies)) == 2
    assert read_browser_state(page)["unsent"] == []


@pytest.mark.services
def test_noscript_message_is_shown_without_javascript(browser, page):
    assert "needs JavaScript" not in page.inner_text("body")
    with browser.new_context(java_script_enabled=False) as context:
        scriptless_page = context.new_page()
        scriptless_page.goto(page.url)
        assert scriptless_page.is_visible("noscript p") and "needs JavaScript" in scriptless_page.inner_text(
            "noscript p"
        )


@pytest.mark.services
def test_browser_frequencies_match_table(page):
    reports = page.evaluate(
        """async () => {
            const { randomize } = await import("./randomize.js");
            return JSON.stringify(Array.from({length: 40000}, () => randomize({sex: "Male", age: "47"})));
        }"""
    )
    scheme = Scheme.load(FORM_DIRECTORY / "scheme.toml")
    columns = scheme.encode_reports(pl.DataFrame(json.loads(reports)))
    for name, value in {"sex": "Male", "age": 47}.items():
        expected = scheme[name].table[scheme[name].values.index(value)]
        observed = np.bincount(columns[name], minlength=len(expected)) / 40_000
        assert (
            np.abs((observed - expected).cumsum()).max() < 0.015
        )  # exceeded by chance once in 30 million runs


@pytest.mark.services
def test_module_weights_match_python(page):
    script = f"""async (source) => {{ {IMPORT}
        const tables = Object.entries(m.values).map(([name, all]) => all.map((v) => m.weights(name, v)));
        return JSON.stringify(tables); }}"""
    assert json.loads(page.evaluate(script, EDGE_CASE_SCHEME.to_js())) == [
        m.weights.tolist() for m in EDGE_CASE_SCHEME.values()
    ]


@pytest.mark.services
@pytest.mark.parametrize("value", ["1.5", "", None, "secret"])
def test_module_rejects_undeclared_answer_without_disclosure(page, value):
    script = f"""async ([source, kids]) => {{ {IMPORT}
        try {{ return m.randomize({{kids}}); }} catch (error) {{ return error.message; }} }}"""
    message = page.evaluate(script, [EDGE_CASE_SCHEME.select_columns(["kids"]).to_js(), value])
    assert message == "The answer for kids is not one of its declared values."


@pytest.mark.services
@pytest.mark.parametrize("is_response_delayed", [False, True])
@pytest.mark.parametrize("width", [320, 1280])
def test_double_tap_on_retry_stores_once_and_keeps_focus(page, read_reports, is_response_delayed, width):
    page.set_viewport_size({"width": width, "height": 900})
    page.route("**/reports", lambda route: route.abort(), times=1)
    submit_form(page)
    page.get_by_text("not known to have arrived").wait_for()
    receipt, box = read_browser_state(page)["receipt"], page.locator("#retry").bounding_box()
    position = (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    pending_routes = []
    page.route("**/reports", lambda route: pending_routes.append(route))

    page.mouse.click(*position)
    while not pending_routes:
        page.wait_for_timeout(10)
    if is_response_delayed:
        page.mouse.click(*position)
    pending_routes[0].continue_()
    wait_for_confirmation(page)
    page.mouse.click(*position)

    assert read_browser_state(page) == {"receipt": receipt, "answered": True, "unsent": []}
    assert [report["receipt"] for report in read_reports()] == [receipt]
    assert len(pending_routes) == 1
    assert "Thank you" in page.inner_text("#status")
    assert page.evaluate("document.activeElement.id") == "retry"
