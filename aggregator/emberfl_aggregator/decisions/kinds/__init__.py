"""The kinds of round, as the aggregator sees them. `trainer.kinds` has the devices' side."""

from emberfl_aggregator.decisions.kinds.base import Kind
from emberfl_aggregator.decisions.kinds.describe import Describe
from emberfl_aggregator.decisions.kinds.evaluate import Evaluate
from emberfl_aggregator.decisions.kinds.initialize import Initialize
from emberfl_aggregator.decisions.kinds.train import Train

KINDS: dict[str, Kind] = {
    kind.name: kind for kind in (Describe(), Initialize(), Train(), Evaluate())
}
