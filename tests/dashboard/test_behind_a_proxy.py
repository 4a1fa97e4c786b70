"""Chromium, HAProxy under a path prefix, two replicas on PostgreSQL and S3, and a real agent."""

import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest
from playwright.sync_api import expect

from emberfl_cli.local import LocalAggregator
from tests.support.browser import button, choose
from tests.support.fleet import Fleet, events, run, wait_for
from tests.support.servers import free_ports
from tests.support.sysfs import monitor, supply

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("haproxy"), reason="there is no haproxy on PATH"),
]

# Each request goes to the next replica, and nothing is served outside the prefix.
CONFIGURATION = """
defaults
    mode http
    timeout connect 10s
    timeout client 120s
    timeout server 120s
    option redispatch 1
listen emberfl
    bind 127.0.0.1:{port} ssl crt {certificate}
    http-request deny unless {{ path_beg /lab/fl/ }}
    http-request replace-path /lab/fl(/.*) \\1
    option http-server-close
    balance roundrobin
    server one 127.0.0.1:{one} ssl verify none
    server two 127.0.0.1:{two} ssl verify none
"""


@contextmanager
def reverse_proxy(folder, one, two):
    (port,) = free_ports(1)
    file, certificate = folder / "haproxy.cfg", one.state / "tls/server.pem"
    file.write_text(
        CONFIGURATION.format(port=port, certificate=certificate, one=one.port, two=two.port)
    )

    def listens():
        assert process.poll() is None, "haproxy has ended"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(["haproxy", "-db", "-f", file]) as process:
        try:
            wait_for(listens)
            yield f"https://127.0.0.1:{port}/lab/fl"
        finally:
            process.kill()


def settled(client):
    """The rounds done, unless one is still being averaged."""
    done = client.job_status("job").rounds_done
    return client.round("job", done + 1).state == "open" and done


@pytest.mark.long
def test_a_job_is_watched_and_steered_while_a_replica_dies(
    tmp_path, shared_stores, monkeypatch, page
):
    monkeypatch.delenv("EMBERFL_TEST_STORES", raising=False)
    options = [f"--{key}={url}" for key, url in shared_stores.items()]
    with Fleet(tmp_path, *options) as fleet:
        spare = LocalAggregator(tmp_path / "spare", "--heartbeat=0.5", *options)
        fleet.callback(spare.cut)
        spare.start()
        address = fleet.enter_context(reverse_proxy(tmp_path, fleet.aggregator, spare))
        failures = []
        page.context.on("response", lambda reply: reply.status < 400 or failures.append(reply.url))
        profile = {"EMBERFL_PROFILE": str(fleet.aggregator.state), "NO_PROXY": "*"}
        link = run("emberfl", "dashboard", "--json", "--address", address, env=os.environ | profile)
        page.goto(json.loads(link.stdout)["url"])

        page.get_by_role("link", name="Fleet").first.click()
        button(page, "Add devices").click()
        page.get_by_label("Labels for them").fill("site = west")
        button(page, "Make a join token").click()
        agent = fleet.add("a", start=False, token=page.locator("#token").inner_text())
        page.reload()
        assert page.url == f"{address}/dashboard/tokens"

        sysfs = tmp_path / "sys"
        monitor(sysfs, 0, "ina3221", in1_label="VDD_IN", in1_input=5000, curr1_input=400)
        with (agent.home / "settings.toml").open("a") as settings:
            settings.write(f'\n[sensors]\nsysfs = "{sysfs}"\n')
        agent.start()
        for percent in (90, 89):  # By the second report it has measured its draw at rest.
            supply(sysfs, "battery", type="Battery", capacity=percent, status="Discharging")
            wait_for(lambda percent=percent: fleet.device("a").battery_percent == percent)
        fleet.submit(rounds=1000, keep_models=1000, steps=60, params={"step_seconds": 0.02})
        wait_for(lambda: events(agent, "saved"))
        monitor(sysfs, 0, "ina3221", curr1_input=1800)

        page.goto(f"{address}/")
        page.get_by_role("link", name="job", exact=True).click()
        energy = page.locator("#figures .tile", has_text="Energy").locator(".figure")
        expect(energy).to_have_text(re.compile(r"[1-9]\d* \w?(J|Wh)"))
        wait_for(lambda: fleet.client.job_status("job").rounds_done)
        button(page, "Pause").click()
        expect(button(page, "Resume")).to_be_visible()
        done = wait_for(lambda: settled(fleet.client))

        page.reload()
        other = page.context.new_page()
        other.goto(page.url)
        for tab in (page, other):
            choose(tab, "Roll back…")
        for tab in (page, other):
            button(tab, "Roll back").click()
        expect(other.locator("#toast")).to_contain_text("rolled back")
        expect(page.get_by_role("dialog")).to_have_count(0)
        job = fleet.client.job_status("job")
        assert (job.rounds_done, job.rounds_planned) == (done + 1, 1001)
        other.close()

        for path in ("jobs", "jobs/job/rounds/1", "devices/a", "fleet?label=site%3Dwest", "events"):
            page.goto(f"{address}/dashboard/{path}")
            links = page.evaluate("[...document.querySelectorAll('a[href]')].map((a) => a.href)")
            assert all(each.startswith(f"{address}/dashboard/") for each in links)

        page.goto(f"{address}/dashboard/jobs/job")
        spare.cut()
        page.get_by_text("More", exact=True).click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download the history").click()
        assert download.value.path().read_bytes() == fleet.client.history_csv("job")
        choose(page, "Cancel the job…")
        button(page, "Cancel the job").click()
        expect(page.locator("h1")).to_contain_text("Cancelled")
        page.locator(".account summary").click()
        button(page, "Log out").click()
        page.wait_for_url(f"{address}/dashboard/login")
        assert not failures
