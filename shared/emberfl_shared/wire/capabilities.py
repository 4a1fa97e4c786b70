"""What an agent can do. `decisions/needs.py` says, in the same names, what a job needs.

The names are `kind.KIND` of round, `compression.NAME`, `recipe.KEY`, `task.HOOK` and
`params.TASK.KEY`.
"""

import hashlib
from typing import Annotated

from pydantic import Field

from emberfl_shared.fields import Message, Name

# Every release follows these. 0.1.0 does not read `reproducible`, but always trains that way.
FIRST_RECIPE_KEYS = frozenset(
    {"task", "params", "seed", "steps", "batch_size", "learning_rate", "compression"}
    | {"proximal_mu", "reproducible"}
)
# The [params] that the built-in tasks have gained since 0.1.0.
LATER_PARAMS = frozenset(
    {"params.images.levels", "params.images.train_from", "params.table.decimal"}
)
# What a task may use of the Task API since then. An agent that lacks one would ignore it.
TASK_HOOKS = ("context", "local_tensors", "sample_weights", "train_step")
EXTRA_DP = "extra.dp"  # An agent says this only while that extra is installed.
LASTING_STORAGE = "storage.lasting"  # Only a device whose job state outlives a cut says this.
SITE = "site"  # It is an aggregator, and speaks for its own devices.

Version = Annotated[str, Field(pattern=r"^[A-Za-z0-9.+!_-]{1,64}$")]
Extras = Annotated[list[Name], Field(min_length=1, max_length=10)]


class Capabilities(Message):
    version: Version  # of emberfl
    can: Annotated[list[Name], Field(max_length=200)]
    # By offered task, the extras that it needs and that are not installed.
    missing_extras: Annotated[dict[Name, Extras], Field(max_length=100)] = Field(
        default_factory=dict
    )

    def digest(self) -> str:
        """It stands for the whole in each check-in, and need only differ from the one before."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:8]


# Its agents report nothing.
FIRST_RELEASE = Capabilities(
    version="0.1.0",
    can=[
        "compression.int8",
        "compression.lossless",
        "kind.evaluate",
        "kind.initialize",
        "kind.train",
    ],
)
