"""Certificates, tokens and secrets, with real processes and TLS."""

import asyncio
import ipaddress
import shutil
import socket
import ssl
import subprocess
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from emberfl_agent.commands.join import join
from emberfl_agent.storage.home import AgentSettings, Home
from emberfl_aggregator.server.certificates import SERVER_NAME
from emberfl_cli.local import LocalAgent
from emberfl_shared.client.link import Link, UnreachableError
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.protocol import Failure
from emberfl_shared.wire.trust import JoinToken, hash_secret
from tests.support.fleet import Fleet, events, wait_for
from tests.support.proxies import HOST, Proxy, Relay

PEM = serialization.Encoding.PEM


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("trust")) as running:
        yield running


class Operator:
    """An aggregator with a certificate from its operator's own CA."""

    def __init__(self, folder):
        self.folder = folder
        self._ca_key = ec.generate_private_key(ec.SECP256R1())
        root = self._sign("root", self._ca_key, -1, x509.BasicConstraints(True, None), ca=True)
        (folder / "ca.pem").write_bytes(root)
        self.issue(starts_in_days=-1)
        self.options = [f"--tls-{part}={folder / part}.pem" for part in ("cert", "key", "ca")]

    def issue(self, starts_in_days):
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))])
        (self.folder / "cert.pem").write_bytes(self._sign("server", key, starts_in_days, names))
        private = key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        (self.folder / "key.pem").write_bytes(private)

    def _sign(self, name, key, starts_in_days, extension, ca=False):
        start = datetime.now(timezone.utc) + timedelta(days=starts_in_days)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._ca_key.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string("CN=root"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(start)
            .not_valid_after(start + timedelta(days=30))
            .add_extension(extension, critical=ca)
            .add_extension(x509.KeyUsage(True, *[False] * 4, ca, ca, False, False), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(issuer, critical=False)
            .sign(self._ca_key, hashes.SHA256())
            .public_bytes(PEM)
        )


def enrol(folder, token):
    join(Home(folder), token, folder.name, AgentSettings())


def said(service, text):
    return [entry for entry in service.log if text in entry["message"]]


def test_an_operators_certificate_is_verified_even_when_it_starts_tomorrow(tmp_path):
    operator = Operator(tmp_path)
    with Relay() as relay, Fleet(tmp_path, *operator.options, "--advertise", relay.url) as fleet:

        def serve_certificate(starts_in_days):
            fleet.aggregator.cut()
            operator.issue(starts_in_days)
            fleet.aggregator.start()

        relay.target = fleet.aggregator.port
        first, second = (JoinToken.decode(fleet.token()) for _ in range(2))
        agent = LocalAgent(tmp_path / "pi", "pi")
        fleet.agents.append(agent)
        enrol(agent.home, first)
        joined_at = fleet.device("pi").last_seen
        unnamed = second.model_copy(update={"addresses": [relay.url.replace(HOST, "localhost")]})
        with pytest.raises(EmberError, match="not valid for 'localhost'"):
            enrol(tmp_path / "other", unnamed)

        serve_certificate(starts_in_days=1)
        with pytest.raises(EmberError, match="clock is the likely cause"):
            enrol(tmp_path / "other", second)
        agent.start()
        wait_for(lambda: said(agent, "clock is the likely cause"))
        tried = relay.passed["down"]
        wait_for(lambda: relay.passed["down"] > tried)
        assert not said(agent, "reached the aggregator")

        serve_certificate(starts_in_days=-1)
        wait_for(lambda: fleet.device("pi").last_seen > joined_at)


def test_no_secret_goes_to_another_aggregator(fleet, tmp_path):
    token = JoinToken.decode(fleet.token())
    with Fleet(tmp_path) as other, Proxy(other.aggregator) as front:
        astray = token.model_copy(update={"addresses": [front.url]})
        for trick in (None, "login", "502"):
            front.meddle = lambda *_, trick=trick: trick
            with pytest.raises(EmberError, match="not the aggregator that made the token"):
                enrol(tmp_path / "astray", astray)

        async def call_as_a_member():
            async with Link(fleet.client.profile, [front.url], "credential") as link:
                await link.tell("PUT", "/device/assignments/a/failure", Failure(error="crashed"))

        with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
            asyncio.run(call_as_a_member())
        assert {call[:3] for call in front.seen} == {("GET", "/v1/enrolment/ca", 0)}

        # The token is unspent, and a stranger at its first address is passed over.
        both = token.model_copy(update={"addresses": [front.url, *token.addresses]})
        enrol(tmp_path / "astray", both)
    assert fleet.device("astray")


@pytest.mark.skipif(shutil.which("curl") is None, reason="needs curl")
def test_curl_trusts_the_aggregator_with_its_ca_file(fleet):
    profile = fleet.client.profile
    command = ["curl", "-sS", "--fail", "--noproxy", "*", f"{profile.url}/v1/jobs"]
    command += ["-H", f"Authorization: Bearer {profile.token}"]
    trusting = [*command, "--cacert", fleet.aggregator.state / "tls/ca.crt"]
    assert subprocess.run(trusting, capture_output=True, check=True).stdout.startswith(b'{"items"')
    assert subprocess.run(command, capture_output=True).returncode == 60  # not verified


@pytest.mark.parametrize("name", [SERVER_NAME, "localhost", HOST])
def test_the_certificates_pass_the_strict_checks_of_newer_pythons(fleet, name):
    context = ssl.create_default_context(cafile=fleet.aggregator.state / "tls/ca.crt")
    context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    with (
        socket.create_connection((HOST, fleet.aggregator.port)) as plain,
        context.wrap_socket(plain, server_hostname=name) as secured,
    ):
        assert name in {value for _, value in secured.getpeercert()["subjectAltName"]}


def test_secrets_stay_private_and_a_revoked_device_stops(fleet):

    token = fleet.token()
    agent = fleet.add("pi", token=token)
    fleet.submit(steps=10**5, params={"step_seconds": 0.05})
    wait_for(lambda: events(agent, "uploaded"))

    state, identity = fleet.aggregator.state, Home(agent.home).identity()
    theirs = agent.home / "data"
    paths = [state, *state.rglob("*"), *agent.home.rglob("*")]
    for path in (path for path in paths if not path.is_relative_to(theirs)):
        with suppress(FileNotFoundError):  # Checkpoints come and go.
            assert path.stat().st_mode & 0o077 == 0, path
    database = b"".join(path.read_bytes() for path in state.glob("emberfl.db*"))
    logs = str([agent.log, fleet.aggregator.log])
    secrets = [JoinToken.decode(token).secret, fleet.client.profile.token, identity.credential]
    assert all(hash_secret(secret).encode() in database for secret in secrets)
    for secret in (*secrets, token, identity.sealing_secret):
        assert secret.encode() not in database and secret not in logs

    daemon = psutil.Process(agent.pid)
    assert daemon.children()
    fleet.client.steer_device("pi", "revoke")
    assert "revoked" in wait_for(lambda: events(agent, "barred"))[0]["message"]
    wait_for(lambda: not daemon.children())
    assert fleet.device("pi").state == "revoked"
