"""A headless Chromium for tests of pages: `from tests.browser import browser, page`."""

import shutil

import pytest

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (program := next(found, None)) is None:
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=program, args=_QUIET)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    """An offline page. The test fails if it logs an error, opens a dialog or asks for a URL."""
    context = browser.new_context(offline=True, viewport={"width": 1200, "height": 800})
    page, problems = context.new_page(), []

    def requested(request):
        if not (request.url.startswith("data:") or request.is_navigation_request()):
            problems.append(request.url)

    page.on("request", requested)
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    yield page
    context.close()
    assert not problems
