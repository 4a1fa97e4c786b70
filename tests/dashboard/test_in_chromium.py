"""A real browser, aggregator and agent."""

import json
import os

import pytest
from playwright.sync_api import expect

from emberfl_shared.views import LabelChange
from tests.support.browser import button
from tests.support.fleet import events, run, wait_for

ENDLESS = {"steps": 100_000, "checkpoint": 20, "params": {"step_seconds": 0.05}}
SET_HIDDEN = """hidden => {
  Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
  document.dispatchEvent(new Event("visibilitychange"));
}"""


def loads_of(page):
    loads = []
    page.on("load", lambda _: loads.append(page.url))
    return loads


@pytest.mark.slow
def test_log_in_watch_a_cut_and_a_resume_and_pause_the_job(fleet, page):
    agent = fleet.add("a")
    fleet.submit(**ENDLESS)
    profile = {"EMBERFL_PROFILE": str(fleet.aggregator.state), "NO_PROXY": "*"}
    page.goto(
        json.loads(run("emberfl", "dashboard", "--json", env=os.environ | profile).stdout)["url"]
    )
    expect(page.get_by_text("Round 1: 0 of 1 in")).to_be_visible()
    page.get_by_role("link", name="Watch the round").click()
    page.wait_for_url("**/rounds/1")

    loads, titles = loads_of(page), page.locator("#timeline svg.chart title")
    expect(titles.filter(has_text="Checkpoint at")).not_to_have_count(0)
    expect(titles.filter(has_text="Crash at")).to_have_count(0)
    agent.cut()
    agent.start()
    expect(titles.filter(has_text="Crash at")).to_have_count(1)
    expect(titles.filter(has_text="Resume at")).to_have_count(1)
    expect(page.locator("[data-name=Rescued]")).to_contain_text("steps")
    assert not loads

    page.get_by_role("link", name="job", exact=True).click()
    button(page, "Pause").press("Enter")
    expect(page.locator("h1")).to_contain_text("Paused")
    expect(button(page, "Resume")).to_be_focused()
    wait_for(lambda: events(agent, "stopped"))

    page.get_by_text("More", exact=True).click()
    button(page, "Cancel the job…").click()
    button(page, "Back").click()
    assert fleet.client.job("job").state == "paused"


@pytest.mark.long
def test_updates_leave_the_user_alone_and_tell_of_an_outage(fleet, page):
    fleet.add("a", start=False)
    page.set_viewport_size({"width": 375, "height": 500})
    page.goto(f"{fleet.client.profile.url}/dashboard/devices/a")
    page.get_by_label("paste").fill(fleet.client.profile.token)
    button(page, "Log in").click()
    page.wait_for_url("**/devices/a")
    loads = loads_of(page)

    def change_meanwhile(label):
        fleet.client.label_device("a", LabelChange(add=[label]))
        expect(page.locator(".head .chip").filter(has_text=label)).to_have_count(1)

    page.get_by_text("More", exact=True).click()
    page.evaluate("scrollTo(0, 60)")
    change_meanwhile("n=<img src=x>")
    assert page.evaluate("scrollY") > 0
    button(page, "Edit labels…").click()
    field = page.get_by_label("Add a label")
    field.fill("site=no")
    change_meanwhile("n=2")
    page.keyboard.type("rth\n")
    expect(page.locator(".head .chip")).to_have_text(["n=2", "site=north"])
    expect(field).to_be_hidden()

    page.evaluate(SET_HIDDEN, True)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    fleet.aggregator.cut()
    page.wait_for_timeout(2000)
    assert not asked
    page.evaluate(SET_HIDDEN, False)
    expect(page.get_by_text("The aggregator is unreachable")).to_be_visible()
    fleet.aggregator.start()
    expect(page.get_by_text("The aggregator is unreachable")).to_be_hidden()
    assert not loads

    page.get_by_role("link", name="Fleet").first.click()
    page.get_by_label("Search by name").press_sequentially("b")
    expect(page.get_by_text("No device matches")).to_be_visible()
    page.keyboard.press("Backspace")
    expect(page.locator("#device-a")).to_be_visible()
    page.context.clear_cookies()
    expect(button(page, "Log in")).to_be_visible()
