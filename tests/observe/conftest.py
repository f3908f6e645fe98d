import os
import shutil

import pytest
from playwright.async_api import async_playwright

from tests.fanout.scaled import low_limits_runner, low_limits_server  # noqa: F401

_NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="session")
async def browser():
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
    if program is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("Chromium is needed: put it on PATH, or name it in CHROMIUM")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser
        await browser.close()


@pytest.fixture
async def show(browser, tmp_path):
    """Open a page with no network. It must ask for nothing, and log no error."""
    context = await browser.new_context(offline=True, viewport={"width": 1200, "height": 900})
    context.set_default_timeout(60_000)
    page, file, trouble = await context.new_page(), tmp_path / "timeline.html", []
    page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)

    async def open_page(html):
        file.write_text(html, encoding="utf-8")
        await page.goto(file.as_uri())
        return page

    yield open_page
    await context.close()
    assert trouble == []
