"""The upstream, sites, peers and helpers."""

from collections.abc import Sequence

from emberfl_cli.render import words
from emberfl_cli.render.console import Tinted
from emberfl_cli.render.tables import table
from emberfl_shared.views.links import LinkView


def listing(links: Sequence[LinkView]) -> list[str]:
    rows = (
        (
            link.role,
            link.name,
            words.state("online" if link.reachable else "offline"),
            words.local_time(link.last_reached) if link.last_reached else "never",
            link.detail,
            Tinted(link.trouble, "red") if link.trouble else None,
        )
        for link in links
    )
    return table(("ROLE", "NAME", "STATE", "LAST REACHED", "DETAIL", "TROUBLE"), rows)
