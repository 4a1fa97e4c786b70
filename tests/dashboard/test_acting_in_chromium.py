"""Double clicks, second tabs, lost answers and reloads, in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.aggregator.test_acting_once import train
from tests.support.browser import button, choose
from tests.support.scripted import PLAIN, ok

pytestmark = pytest.mark.slow


@pytest.fixture
def visit(served, page):
    """Opens a page as the operator, with a job in its third round."""
    served.join("a")
    served.start(rounds=20, keep_models=20, **PLAIN)
    train(served, 2)

    def go(path, tab=page):
        tab.goto(f"{served.url}/dashboard/{path}")
        return tab

    log_in(go("login"), "the-operator")
    return go


def log_in(tab, secret):
    tab.get_by_label("paste").fill(secret)
    button(tab, "Log in").click()
    tab.wait_for_url("**/dashboard/")


def told(served, *kinds):
    trail = ok(served.call("GET", "/events?audit=true")).json()
    return [event["kind"] for event in trail if event["kind"].startswith(kinds)]


def click_twice(page, name, gap_ms):
    """As two single clicks. The page's timers see just the real gap, however busy the machine."""
    button(page, name).hover()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 8)
    for wait in (gap_ms, 0):
        page.mouse.down()
        page.mouse.up()
        page.clock.run_for(wait)
        page.wait_for_timeout(wait)
    page.clock.resume()


def test_a_double_click_is_one_action(served, page, visit):
    page.clock.install()
    for path, names in (("jobs/job", ("Pause", "Resume")), ("devices/a", ("Drain", "Release"))):
        visit(path)
        for turn, gap_ms in enumerate((80, 400, 400, 200)):
            click_twice(page, names[turn % 2], gap_ms)
            expect(button(page, names[1 - turn % 2])).to_be_visible()
    done = told(served, "job_paused", "job_resumed", "device_")
    assert done == ["job_paused", "job_resumed"] * 2 + ["device_drained", "device_released"] * 2


@pytest.mark.long
def test_a_rollback_from_two_tabs_or_a_stale_one_keeps_good_rounds(served, page, visit):
    other = visit("jobs/job", page.context.new_page())
    for tab in (other, visit("jobs/job")):
        choose(tab, "Roll back…")
    button(page, "Roll back").click()
    expect(page.locator("#toast")).to_have_text("job was rolled back")
    choose(page, "Roll back…")
    train(served, 3)
    button(other, "Roll back").click()
    expect(other.locator("#toast")).to_contain_text("done already")
    button(page, "Roll back").click()
    expect(page.locator("#toast")).to_contain_text("since you looked, round 4")
    assert (told(served, "job_rolled"), served.model()["w"][0]) == (["job_rolled_back"], 6)

    choose(page, "Cancel the job…")
    train(served)
    button(page, "Cancel the job").click()
    expect(page.locator("h1")).to_contain_text("Cancelled")


def test_confirming_again_after_a_lost_answer_extends_once(served, page, visit):
    def lose_answer(route):
        request = route.request
        headers = request.all_headers() | {"sec-fetch-site": "same-origin"}
        ok(served.http.post(request.url, content=request.post_data, headers=headers))
        route.abort()

    visit("jobs/job/rounds/3").route("**/extend", lose_answer, times=1)
    button(page, "Extend…").click()
    button(page, "Extend").click()
    expect(page.get_by_role("alert")).to_contain_text("may or may not")
    button(page, "Extend").click()
    expect(page.locator("#toast")).to_contain_text("done already")
    assert served.call("GET", "/jobs/job/rounds/3").json()["seconds_left"] == 400


def test_a_join_token_is_made_once_listed_and_revoked(served, page, visit):
    page.clock.install()
    button(visit("fleet"), "Add devices").click()
    page.get_by_label("How many").fill("none")
    button(page, "Make a join token").click()
    expect(page.get_by_role("alert")).to_contain_text("use a whole number")
    page.get_by_label("How many").fill("1,000")
    click_twice(page, "Make a join token", 150)
    expect(page.locator("#token")).to_contain_text("ember1.")
    page.reload()
    expect(page.get_by_role("cell", name="Admit 1,000 devices")).to_have_count(1)
    button(page, "Revoke…").click()
    button(page, "Revoke").click()
    expect(page.locator("#tokens tbody th")).to_have_text(["operator"])


def test_a_tab_neither_shows_nor_acts_under_a_name_that_it_has_lost(served, page, visit):
    secret = served.call("POST", "/tokens", json={"kind": "operator", "name": "night"}).json()
    polls = []
    visit("jobs/job").route("**/jobs/job", lambda route: polls.append(route))
    log_in(visit("login", page.context.new_page()), secret["token"])
    with page.expect_response("**/pause") as answer:
        button(page, "Pause").click()
    assert (answer.value.status, served.job()["state"]) == (412, "running")
    page.unroute_all()
    expect(page.locator(".account summary")).to_have_text("night")


def test_a_dialog_says_what_it_does_or_lacks(served, page, visit):
    for action in ("drain", "quarantine"):
        ok(served.call("POST", f"/devices/a/{action}"))
    button(visit("devices/a"), "Release…").click()
    expect(page.get_by_role("dialog")).to_contain_text("both its quarantine and its drain")
    button(page, "Release").click()
    expect(button(page, "Drain")).to_be_visible()
    choose(page, "Edit labels…")
    page.get_by_label("Add a label").fill("a=1, b=2, site = west")
    button(page, "Save").click()
    expect(page.locator(".head .chip")).to_have_text(["a=1", "b=2", "site=west"])

    choose(visit("jobs/job"), "Change settings…")
    for quorum, words in (("", "at least one setting"), ("8", "quorum (8) is above")):
        page.get_by_label("Quorum").fill(quorum)
        button(page, "Save").click()
        expect(page.get_by_role("alert")).to_contain_text(words)
    assert not told(served, "job_updated")
