"""What commands print for people. Text from elsewhere is shown as text, never as markup."""

from emberfl_cli.render.console import err, say
from emberfl_cli.render.jobs import round_line
from emberfl_cli.render.plans import plan
from emberfl_cli.render.tables import figures

__all__ = ["err", "figures", "plan", "round_line", "say"]
