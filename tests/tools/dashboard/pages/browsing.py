"""Steps that the tests take in the browser."""

import pytest

expect = pytest.importorskip("playwright.sync_api").expect


def open_page(page, dashboard, fragment):
    """`fragment` is what follows "#/" in the URL, such as "tasks?state=FAILED"."""
    page.goto(f"{dashboard.link}#/{fragment}")


def visit(page, title, *texts):
    """Goes to a page through the menu."""
    page.locator("nav").get_by_text(title, exact=True).click()
    expect(page.locator("h1")).to_have_text(title)
    shows(page, *texts)


def shows(page, *texts):
    """Waits for the texts, in the page or its notices. No markup may have become an element."""
    for text in texts:
        expect(page.locator("main")).to_contain_text(text)
    assert page.locator("#planted").count() == 0
