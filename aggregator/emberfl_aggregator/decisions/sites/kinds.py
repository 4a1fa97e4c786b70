"""The kinds of round that a site closes by passing their results up, as it cannot judge them."""

from collections.abc import Sequence

from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.kinds.base import Delivery, Inputs, Kind, Outcome
from emberfl_aggregator.decisions.kinds.describe import Describe
from emberfl_aggregator.decisions.kinds.initialize import Initialize
from emberfl_shared import codec


class _DescribeAtSite(Describe):
    def close(self, inputs: Inputs, deliveries: Sequence[Delivery]) -> Outcome:
        return Outcome()


class _InitializeAtSite(Initialize):
    def close(self, inputs: Inputs, deliveries: Sequence[Delivery]) -> Outcome:
        """The upstream will soon ask for the frozen tensors, so they are fetched from a device."""
        seeded = dict(deliveries[0].read(lambda upload: codec.Decoder(upload, {}).tensors()))
        frozen, initial = deliveries[0].result.frozen, inputs.models.save(inputs.job.name, seeded)
        return Outcome(
            job_fields={"initial": initial, "frozen": frozen, "base_state": frozen and "awaited"}
        )


SITE_KINDS: dict[str, Kind] = KINDS | {
    "describe": _DescribeAtSite(),
    "initialize": _InitializeAtSite(),
}
