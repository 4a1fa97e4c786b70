"""The agent and the operator's client behind the proxies that the environment names."""

import asyncio
import os
import socket
import traceback

import pytest

from emberfl_agent.commands.join import join
from emberfl_agent.storage.home import AgentSettings, Home
from emberfl_cli.client import Client
from emberfl_shared.client.link import Link, UnreachableError
from emberfl_shared.errors import EmberError
from emberfl_shared.wire import proxies
from emberfl_shared.wire.trust import JoinToken
from tests.support.fleet import Fleet
from tests.support.proxies import HOST, ForwardProxy

UNADVERTISED = "https://127.0.0.9:1"  # Only a tunnel leads there, and no certificate names it.


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("proxies")) as running:
        yield running


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


def as_operator(profile):
    with Client(profile) as client:
        client.require_ready()


def as_agent(profile):
    async def call():
        async with (
            Link(profile, [profile.url], None) as link,
            link.request("GET", "/ready", expect=(204,)),
        ):
            pass

    asyncio.run(call())


@pytest.fixture(params=[as_operator, as_agent])
def call(request, fleet):
    return lambda **changes: request.param(fleet.client.profile.model_copy(update=changes))


def failure_of(call):
    with pytest.raises((EmberError, UnreachableError)) as failure:
        call()
    told = "".join(traceback.format_exception(failure.value))
    assert "hunter" not in told and "4711" not in told
    return str(failure.value)


@pytest.mark.parametrize(
    ("variable", "scheme"),
    [("https_proxy", "http"), ("all_proxy", "socks5"), ("ALL_PROXY", "socks5h")],
)
def test_a_tunnel_leads_to_any_address_and_the_name_is_still_verified(
    fleet, call, environment, variable, scheme
):
    with ForwardProxy(fleet.aggregator.port, scheme, b"me:hunter/2") as proxy:
        environment(variable, proxy.url.replace("//", "//me:hunter%2F2@"))
        environment("no_proxy", "fd00::/8, 10.0.0.0/8")
        call(url=UNADVERTISED)
        assert proxy.tunnels == 1
        assert "mismatch" in failure_of(lambda: call(url=UNADVERTISED, server_name="another"))

        environment(variable, proxy.url.replace("//", "//me:hunter3@"))
        assert f"through the proxy {proxy.url}" in failure_of(call)


def test_a_device_joins_through_a_tunnel(fleet, environment, tmp_path):
    token = JoinToken.decode(fleet.token()).model_copy(update={"addresses": [UNADVERTISED]})
    with ForwardProxy(fleet.aggregator.port) as proxy:
        environment("https_proxy", proxy.url)
        environment("no_proxy", "fd00::/8")
        join(Home(tmp_path), token, "pi", AgentSettings())
    assert fleet.device("pi")


def test_a_range_in_no_proxy_goes_round_the_proxy(fleet, call, environment):
    environment("https_proxy", "socks4://never looked at")
    environment("no_proxy", "fd00::/8,127.0.0.0/8")
    call()


@pytest.mark.parametrize(
    "url",
    [
        "socks4://me:hunter2@127.0.0.1:1",
        "http://me:hunter/2@127.0.0.1:1",
        "http://localhost:4711/hunter@127.0.0.1:1",
        "http://localhost:4711#hunter@127.0.0.1:1",
        "me:hunter2",
        "http://",
        "http://127.0.0.1:99999",
    ],
)
def test_a_bad_proxy_url_is_named_by_its_variable(call, environment, url):
    environment("https_proxy", url)
    assert "https_proxy must look like" in failure_of(call)


def test_a_socks_proxy_that_is_silent_or_is_none_is_named(call, environment, monkeypatch, fleet):
    monkeypatch.setattr(proxies, "SOCKS_SECONDS", 0.1)
    with socket.create_server((HOST, 0)) as silent:
        for port in (silent.getsockname()[1], fleet.aggregator.port):
            environment("all_proxy", f"socks5://me:hunter2@{HOST}:{port}")
            assert f"through the proxy socks5://{HOST}:{port}" in failure_of(call)


@pytest.mark.parametrize(
    ("entries", "spared", "others"),
    [
        ("*", ["a.example", "[fd00::1]"], []),
        ("a.example, *", ["b.example"], []),
        ("192.168.1.7/16", ["192.168.200.1"], ["192.169.0.1", "[::1]", "a.example"]),
        ("fd00::/8 ::1 [fe80::1]:8470", ["[fd12::5]", "[0::1]", "[fe80::1]:8470"], ["[fe80::1]"]),
        ("0.0.1,10.0.0.2:8470", ["10.0.0.2:8470"], ["10.0.0.2:8471", "10.0.0.1"]),
        ("Lab.Example", ["lab.example", "fl.LAB.example:1", "lab.example."], ["slab.example"]),
        (".a.example,*.b.example", ["x.a.example", "a.example", "x.b.example"], ["example"]),
        ("a.example:443,https://b.example", ["a.example", "b.example"], ["a.example:8470"]),
        (",<local>,[,/8,:,.", [], ["a.example", "10.0.0.1"]),
    ],
)
def test_what_no_proxy_covers(environment, entries, spared, others):
    environment("HTTPS_PROXY", "127.0.0.1:1")
    environment("NO_PROXY", entries)
    assert [h for h in (*spared, *others) if not proxies.proxy_for(f"https://{h}")] == spared
