"""What holds on every page: refreshes, sorting, filters, times and the token."""

import re

import shoal

from .browsing import expect, open_page, shows
from .incident import MARKUP


def test_every_page_opens_after_the_incident(page, incident):
    open_page(page, incident.dashboard, "nodes")
    shows(page, f"head {MARKUP}", "doomed")
    for link in page.locator("nav a").all():
        link.click()
        expect(page.locator("h1")).to_have_text(link.text_content())
        expect(page.locator("#page .loading")).to_have_count(0)
        expect(page.locator("#live")).to_have_text("Live")


def test_a_refresh_keeps_focus_typed_text_and_scroll(page, incident, connected):
    task = shoal.remote(name=f"refreshed {MARKUP}")(lambda: None)
    shoal.get([task.remote() for _ in range(20)])
    page.set_viewport_size({"width": 420, "height": 500})
    open_page(page, incident.dashboard, "tasks")
    page.get_by_role("searchbox").press_sequentially("refreshed")
    expect(page).to_have_url(re.compile("q=refreshed"))
    expect(page.locator("tbody tr")).to_have_count(20)
    expect(page.get_by_role("searchbox")).to_be_focused()
    link = page.locator("tbody tr").nth(3).get_by_role("link").first
    target = link.get_attribute("href")
    link.focus()
    page.evaluate("document.querySelector('.scroll').scrollLeft = 150; scrollTo(0, 200)")

    shoal.get(task.remote())
    expect(page.locator("tbody tr")).to_have_count(21)
    expect(page.locator(":focus")).to_have_attribute("href", target)
    expect(page.locator(".scroll")).to_have_js_property("scrollLeft", 150)
    assert page.evaluate("scrollY") >= 200
    expect(page.get_by_role("searchbox")).to_have_value("refreshed")
    expect(page.locator("time").first).to_have_text(re.compile(r"^\d{4}-\d\d-\d\d [\d:]{8} UTC$"))


def test_a_wrong_token_is_said_to_be_wrong(page, incident):
    page.goto(f"{incident.dashboard.origin}/#/actors")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_label("Token").fill("mistaken")
    page.get_by_role("button", name="Open").click()
    expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
    page.get_by_label("Token").fill(incident.dashboard.key)
    page.get_by_role("button", name="Open").click()
    expect(page.locator("h1")).to_have_text("Actors")
    assert "token" not in page.url


def test_the_theme_is_remembered(page, incident):
    open_page(page, incident.dashboard, "groups")
    page.get_by_role("button", name="Dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 19, 24)")


def test_open_details_and_a_log_that_is_scrolled_up_survive_an_update(page, incident):
    open_page(page, incident.dashboard, "autoscaler")
    observed = page.evaluate(
        """async () => {
          const { h, update } = await import("/static/dom.js");
          const parent = document.body.appendChild(h(""));
          const draw = (lines) => update(parent, [
            lines > 200 && h("p", "Something new, above the rest"),
            h("details", h("summary", `${lines} lines`)),
            h("pre.block", { "data-follow": true }, "line\\n".repeat(lines)),
          ]);
          draw(100);
          const [details, log] = parent.children;
          details.open = true;
          const before = log.scrollTop;
          draw(200);
          const hasFollowed = log.scrollTop > before;
          log.scrollTop = 40;
          draw(300);
          return [hasFollowed, log.scrollTop, parent.querySelector("[open]").textContent];
        }"""
    )
    assert observed == [True, 40, "300 lines"]


def test_a_selection_pauses_the_page_and_that_is_said(page, incident):
    open_page(page, incident.dashboard, "overview")
    page.get_by_role("heading", name="Object store").select_text()
    expect(page.locator("#live")).to_contain_text("Paused at 20")
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator("#live")).to_have_text("Live")


def test_the_keyboard_sorts_a_table_and_a_reload_keeps_the_order(page, incident):
    open_page(page, incident.dashboard, "waiting?resources=CPU%3D0&asked=1")
    names = page.locator("#verdict tbody td:first-child")
    page.get_by_role("button", name="Node").press("Enter")
    expect(page.locator("[aria-sort=ascending]")).to_have_text("Node")
    expect(names).to_have_text(["gpus", f"head {MARKUP}"])
    page.keyboard.press("Enter")
    expect(names).to_have_text([f"head {MARKUP}", "gpus"])
    page.reload()
    expect(names).to_have_text([f"head {MARKUP}", "gpus"])
    names.last.get_by_role("link").press("Enter")
    expect(page.locator("h1")).to_be_focused()
