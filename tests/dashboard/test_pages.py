import csv
import re
from urllib.parse import urldefrag, urljoin

from emberfl_agent.daemon.capabilities import CAN
from emberfl_aggregator.decisions import lanes
from emberfl_aggregator.service.views import job_views
from emberfl_shared.tensors import from_safetensors
from emberfl_shared.wire.capabilities import Capabilities
from tests.support.populate import populate
from tests.support.scripted import ok, weights
from tests.support.visitor import Document, Visitor

MARKUP = "\"'><img src=x onerror=alert(1)></svg><script>alert(1)</script>{{7*7}}"
REVERSING = "\u202eevil"


def names(page):
    return [id_.removeprefix("device-") for id_ in page.values("id", "tr")]


def play_round(server, device, value=1.0, **metrics):
    scored = {"evaluation": {"samples": 1, "metrics": metrics}} if metrics else {}
    ok(device.deliver(weights(value), loss=1 / value, **scored))
    server.settle()


def test_empty_pages_name_the_next_command(server, operator):
    for path in ("", "fleet"):
        assert "emberfl token create" in operator.read(path).text
    server.join("a")
    for path in ("", "jobs"):
        assert "emberfl job submit" in operator.read(path).text
    ok(server.submit())
    assert "0 of 1" in operator.read("jobs/job").text
    assert "First model" in operator.read("jobs/job/rounds/0").text


def test_every_link_holds_behind_a_proxy_that_adds_a_path(server):
    populate(server.aggregator, devices=60, rounds=25, cohort=35)

    async def proxy(scope, receive, send):
        assert scope["path"].startswith("/fl/"), "a link has left the proxy's path"
        inside = {"path": scope["path"][3:], "raw_path": scope["raw_path"][3:]}
        await server.http.app(scope | inside, receive, send)

    visitor = Visitor(proxy, "https://localhost/fl")
    for entrance in ("https://localhost/fl/", "https://localhost/fl/dashboard"):
        assert visitor.get(entrance, follow_redirects=True).url.path == "/fl/dashboard/login"
    visitor.log_in()
    waiting, kinds = [str(visitor.base_url)], set()
    while waiting:
        url = urldefrag(waiting.pop()).url
        kind = re.sub(r"\w+-\d+|\d+|(?<==)[^&]*|&.*", "", url)  # One of each will do.
        if kind in kinds:
            continue
        kinds.add(kind)
        reply = ok(visitor.get(url))
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        if reply.headers["content-type"].startswith("text/html"):
            page = Document(reply.text)
            links = [urljoin(url, link) for link in page.values("href") + page.values("src")]
            targets = links + [urljoin(url, action) for action in page.values("action")]
            assert all(target.startswith(str(visitor.base_url)) for target in targets), url
            assert len(page.values("id")) == len(set(page.values("id"))), url
            assert not page.values("style")
            waiting += links
    assert len(kinds) > 20


def test_the_fleet_sorts_filters_and_pages(server, operator):
    populate(server.aggregator, devices=120, rounds=3)
    fleet = server.call("GET", "/devices", params={"limit": 200}).json()["items"]

    def listed(query):
        return names(operator.read(f"fleet?{query}"))

    def where(condition):
        return [device["name"] for device in fleet if condition(device)]

    assert listed("") + listed("offset=50") + listed("offset=100") == where(bool)
    assert listed("trouble=1") == where(lambda device: device["trouble"]) != []
    assert listed("state=offline&search=") == where(lambda device: device["state"] == "offline")
    assert listed("label=site%3Dridge&search=-00") == where(lambda d: "ridge-00" in d["name"])
    fastest = max(fleet, key=lambda device: device["bandwidth"])["name"]
    assert listed("sort=bandwidth&descending=1")[0] == fastest
    assert "No device matches" in operator.read("fleet?search=%25").text


def test_a_job_is_steered_by_its_forms(server, operator):
    [a] = server.join("a")
    server.start(rounds=5)
    play_round(server, a, 1.0)
    play_round(server, a, 2.0, accuracy=0.875)
    assert "Accuracy 87.5% after round 1" in operator.read("jobs/job").text

    operator.steer("jobs/job/pause")
    assert "Paused" in operator.read("jobs/job/rounds/3").text
    operator.steer("jobs/job/resume")
    operator.steer(
        "jobs/job/update", rounds="7", deadline="2 min", devices_per_round="1", quorum=""
    )
    assert [server.job()["spec"][key] for key in ("rounds", "deadline")] == [7, 120]
    operator.steer("jobs/job/rounds/3/extend", by="10m")
    assert server.call("GET", "/jobs/job/rounds/3").json()["seconds_left"] == 700
    refusal = operator.submit("jobs/job/rounds/3/close")
    assert refusal.status_code == 409
    assert "round 3 has 0 updates" in Document(refusal.text).text

    operator.steer("jobs/job/promote", round=2)
    assert "Is to fetch round 2 of job" in operator.read("devices/a").text
    operator.steer("jobs/job/rollback", round=1)
    assert from_safetensors(operator.get("jobs/job/model?round=3").content)["w"][0] == 1.0
    operator.steer("jobs/job/cancel")
    assert operator.read("jobs/job").values("data-opens") == ["promote", "delete"]
    assert "87.5%" in operator.read("jobs/job").text  # though its last model has no score
    assert "job job was cancelled by operator" in operator.read("events?audit=1").text
    for path in ("", "jobs", *(f"jobs/job/rounds/{number}" for number in range(5))):
        operator.read(path)


def test_a_device_is_steered_by_its_forms(server, operator):
    page = Document(operator.submit("join-token", uses=2, label="site=north").text)
    assert re.search(r"admits 2 devices .* ember1\.\S+", page.text)
    server.join("a")
    operator.steer("devices/a/drain")
    assert "../devices/a/release" in operator.read("devices/a").values("action")
    operator.steer("devices/a/quarantine")
    assert "Quarantined by the operator" in operator.read("fleet?trouble=1").text
    operator.steer("devices/a/release")
    assert "No device is in trouble" in operator.read("").text
    operator.steer("devices/a/revoke")
    assert not operator.read("devices/a").values("data-opens")


def test_bad_input_gets_a_page_that_names_the_cause(server, operator):
    server.join("a")
    server.start()
    for reply, status, cause in (
        (operator.get("jobs/jab"), 404, "did you mean 'job'"),
        (operator.get("jobs/job/rounds/9"), 404, "only as far as round 1"),
        (operator.get("no/such/page"), 404, "no such page"),
        (operator.get("static/app.py"), 404, "no such file"),
        (operator.get("fleet?sort=colour"), 422, "sort"),
        (operator.get("fleet?label=%00"), 422, "label"),
        (operator.get(f"jobs?offset={10**30}"), 422, "offset"),
        (operator.submit("jobs/job/update", deadline="soon"), 422, "not a length of time"),
        (operator.submit("jobs/job/rollback"), 422, "round"),
        (operator.submit("jobs/job/rounds/1/extend", by="-1"), 422, "by"),
        (operator.submit("join-token", uses=0), 422, "uses"),
    ):
        assert reply.status_code == status
        assert cause in Document(reply.text).text


def test_text_from_devices_and_users_stays_text(server, operator):
    [a] = server.join("a")
    operator.steer("devices/a/labels", add=[MARKUP, REVERSING])
    server.start(rounds=3, params={MARKUP: MARKUP})
    play_round(server, a)
    play_round(server, a, **{MARKUP: 1.0, f"=1+1\x1b[2J{REVERSING}": 2.0})
    filtered = operator.get("fleet", params={"label": MARKUP, "search": MARKUP[:60]})
    refused = operator.submit("jobs/job/update", deadline=MARKUP)
    paths = ("", "fleet", "devices/a", "jobs", "jobs/job", "jobs/job/rounds/1", "events")
    for reply in (filtered, refused, *map(operator.get, paths)):
        page = Document(reply.text)
        assert "<img src=x onerror=alert(1)></svg>" in page.text, reply.url
        assert [tag for tag, _ in page.elements].count("script") == 1
        assert not page.values("onerror")
        assert not set("\x1b\u202e") & set(reply.text)

    headings = next(csv.reader(operator.get("jobs/job/history.csv").text.splitlines()))
    assert not [heading for heading in headings if heading.startswith("=")]
    operator.steer("devices/a/labels", remove=operator.read("devices/a").values("value", "input"))
    assert server.fleet()["a"]["labels"] == []


def test_a_long_jobs_curves_are_thinned_and_keep_their_ends(server):
    populate(server.aggregator, devices=2, rounds=100)
    numbers = [row.number for row in job_views.sampled_history(server.aggregator, "keywords", 10)]
    assert numbers == [*range(0, 100, 11), 100]


def test_a_lane_shows_no_training_while_its_job_is_paused(server, operator):
    [a] = server.join("a")
    server.start()
    a.check_in(progress={"assignment": a.assignment().id, "start": "first"})
    for action in ("pause", "resume", None):
        server.wait(10, alive=[a])
        if action:
            operator.steer(f"jobs/job/{action}")
    [lane] = server.call("GET", "/jobs/job/rounds/1").json()["timeline"]["lanes"]
    assert [(span["start"], span["end"]) for span in lane["spans"]] == [(0, 10), (20, 30)]

    story = [("start", 0, 0), ("cut", 1, 5), ("held", 2, 5), ("released", 3, 5)]
    assert lanes.draw(story, 0, 4, None)[0][-1].kind == "down"


def test_pages_show_versions_and_who_needs_an_upgrade(server, operator):
    new, _ = server.join("new", "old", task="table")
    new.capabilities = Capabilities(version="0.2.0", can=CAN)
    new.reboot()
    server.start(task="table", params={"decimal": ","})
    assert "it needs an upgrade, as emberfl 0.1.0 lacks" in operator.read("jobs/job").text
    assert "agent 0.2.0" in operator.read("fleet").text
    assert "emberfl 0.1.0" in operator.read("devices/old").text


def test_a_job_in_epochs_is_shown_from_its_round_of_statistics_on(server, operator):
    (device,) = server.join("a")
    device.capabilities = Capabilities(version="0.3.0", can=CAN)
    device.check_in()
    ok(server.submit("first", statistics=True))
    assert "Statistics" in operator.read("jobs/first").text
    assert "Statistics" in operator.read("jobs/first/rounds/-1").text
    ok(server.call("POST", "/jobs/first/cancel"))
    server.start(epochs=2)
    assert "at step 0" in operator.read("jobs/job/rounds/1").text
    assert "epochs" in operator.read("compare").text
