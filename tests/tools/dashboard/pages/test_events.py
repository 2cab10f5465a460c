"""The page of events."""

from .browsing import expect, open_page, shows
from .incident import MARKUP


def test_the_nodes_death_and_the_heads_restart_are_shown_with_their_causes(page, incident):
    open_page(page, incident.dashboard, "events?state=ERROR&q=head")
    shows(page, "Head recovered", "an end that was not clean", f"head {MARKUP}")
    open_page(page, incident.dashboard, f"events?node={incident.node_ids['doomed']}")
    page.get_by_label("Kind").select_option("NODE_DIED")
    expect(page.locator("tbody tr")).to_have_count(1)
    shows(page, "has died. Its agent's process has ended.")
    page.locator("tbody").get_by_role("link", name="doomed").click()
    expect(page.locator("h1")).to_have_text("Node")
