"""`emberfl serve`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from emberfl_cli.commands.store_options import store_options
from emberfl_shared.system import logs
from emberfl_shared.system.commands import EXISTING_FILE, log_format_option, needs_extra

if TYPE_CHECKING:
    from emberfl_aggregator.store.stores import StoreUrls


def _seconds_kept(typed: str) -> float:
    from pydantic import TypeAdapter, ValidationError

    from emberfl_shared.job_spec import Deadline

    try:
        return (
            math.inf if typed == "forever" else TypeAdapter[float](Deadline).validate_python(typed)
        )
    except ValidationError:
        raise click.UsageError("--keep-history takes a time such as 90d, or forever") from None


@click.command()
@store_options
@click.option("--listen", default="0.0.0.0:8470", metavar="HOST:PORT")
@click.option(
    "--advertise",
    multiple=True,
    metavar="URL",
    help="Where devices find this aggregator; repeatable.  [default: this machine's addresses]",
)
@click.option("--tls-cert", type=EXISTING_FILE, help="Your own certificate chain, in PEM.")
@click.option("--tls-key", type=EXISTING_FILE, help="Its key.")
@click.option("--tls-ca", type=EXISTING_FILE, help="Its root, unless that is a public authority.")
@click.option(
    "--heartbeat",
    type=click.FloatRange(0.05, 3600),
    default=10.0,
    metavar="SECONDS",
    help="Between a working device's check-ins. An idle one waits 5.5 times as long.",
)
@click.option(
    "--webhook",
    metavar="URL",
    envvar="EMBERFL_WEBHOOK",
    show_envvar=True,
    help="Post here when a job stalls, fails, finishes or promotes, or devices are in trouble.",
)
@click.option(
    "--keep-history",
    default="14d",
    metavar="TIME|forever",
    help="For so long a round keeps what each device did in it. Its figures stay for ever.",
)
@click.option(
    "--upstream",
    metavar="TOKEN|none",
    envvar="EMBERFL_UPSTREAM",
    show_envvar=True,
    help="Be a site: join the aggregator that made this join token, as one device. It is "
    "remembered, until none leaves it.",
)
@click.option("--name", help="Of this site, at its upstream.  [default: HOST-xxxx]")
@click.option(
    "--peer",
    "peer_tokens",
    multiple=True,
    metavar="TOKEN",
    envvar="EMBERFL_PEERS",
    show_envvar=True,
    help="Exchange models with the aggregator that made this join token; repeatable.",
)
@log_format_option
def serve(
    urls: "StoreUrls",
    listen: str,
    advertise: tuple[str, ...],
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_ca: Path | None,
    heartbeat: float,
    webhook: str | None,
    keep_history: str,
    upstream: str | None,
    name: str | None,
    peer_tokens: tuple[str, ...],
    log_format: str,
) -> None:
    """Run the aggregator. The first start makes its CA and operator.json."""
    with needs_extra("server"):
        from emberfl_aggregator.server import serving
        from emberfl_aggregator.server.certificates import OperatorCertificate
        from emberfl_aggregator.service.context import Heartbeats
        from emberfl_aggregator.service.upstream.joining import Upstream
        from emberfl_shared.wire.trust import JoinToken

    certificate = OperatorCertificate(tls_cert, tls_key, tls_ca) if tls_cert and tls_key else None
    if certificate is None and (tls_cert or tls_key or tls_ca):
        raise click.UsageError("your own certificate needs both --tls-cert and --tls-key")
    kept = _seconds_kept(keep_history)
    peers = [JoinToken.decode(token) for token in peer_tokens]
    if name and upstream in (None, "none"):
        raise click.UsageError("--name goes with the token of --upstream")
    above = None
    if upstream:
        above = Upstream(None if upstream == "none" else JoinToken.decode(upstream), name)
    logs.configure(log_format)
    serving.serve(
        urls,
        listen,
        list(advertise),
        Heartbeats(heartbeat),
        certificate,
        webhook,
        kept,
        peers,
        above,
    )
