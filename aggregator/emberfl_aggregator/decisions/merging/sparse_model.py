"""Under `sparse`, a round's model is what devices can reach by a sparse difference.

That rounded model is the true one: it is hashed, scored, exported and trained on. What it lacks of
the merged one is kept with the server optimizer's state, and so shares its fate in a rollback.
"""

from dataclasses import replace

import numpy as np

from emberfl_aggregator.decisions.merging.merge import Merged, MergeState
from emberfl_shared.codec import sparse
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import Tensors
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.updates.sparse import adapters, difference, restored
from emberfl_shared.wire.layout import Layout, trained

REMAINDER = "remainder/"


def with_remainder(model: Tensors, layout: Layout, optimizer: Tensors, sign: int = 1) -> Tensors:
    """The parameters as they will be once devices have been sent all that is owed."""
    whole = dict(model)
    for name in trained(layout):
        if (owed := optimizer.get(REMAINDER + name)) is not None:
            moved = model[name] + sign * restored(owed).reshape(model[name].shape)
            whole[name] = np.asarray(moved).astype(model[name].dtype)
    return whole


def rounded(
    spec: JobSpec, layout: Layout, current: Tensors, before: MergeState, merged: Merged
) -> tuple[Merged, bytes | None]:
    """With the difference from `current`, if the job's models travel as such."""
    if not COMPRESSIONS[spec.compression].chained or merged.model is current:
        return merged, None
    remainder = {
        name.removeprefix(REMAINDER): array
        for name, array in before.optimizer.items()
        if name.startswith(REMAINDER)
    }
    content, remainder = difference(
        merged.model, current, trained(layout), remainder, adapters(layout)
    )
    kept = merged.state.optimizer | {REMAINDER + name: array for name, array in remainder.items()}
    model = dict(sparse.decode([content], current))
    return replace(merged, model=model, state=replace(merged.state, optimizer=kept)), content
