"""Flower's strategies on given arrays. It runs in Flower's environment, without emberfl.

Its arguments are an .npz of `first`, `changes` and `samples`, and the .npz to write.
"""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.serverapp import strategy

given = np.load(sys.argv[1])
cohort = len(given["samples"])
NOBODY: dict[str, Any] = {"fraction_train": 0.0}  # The replies are made up here, so none is asked.
STRATEGIES = {
    "mean": strategy.FedAvg(**NOBODY),
    "median": strategy.FedMedian(**NOBODY),
    "trimmed_mean": strategy.FedTrimmedAvg(**NOBODY, beta=0.2),
    "multi_krum": strategy.MultiKrum(
        **NOBODY, num_malicious_nodes=2, num_nodes_to_select=cohort - 2
    ),
    "fedavgm": strategy.FedAvgM(**NOBODY, server_momentum=0.9),
    "fedadam": strategy.FedAdam(**NOBODY, eta=0.01),
    "fedyogi": strategy.FedYogi(**NOBODY, eta=0.01),
}


def reply(values: Any, samples: int) -> Any:
    arrays, metrics = ArrayRecord({"w": Array(values)}), MetricRecord({"num-examples": samples})
    return SimpleNamespace(
        content=RecordDict({"arrays": arrays, "metrics": metrics}), has_error=lambda: False
    )


results = {}
for name, rule in STRATEGIES.items():
    model = given["first"]
    for number, changes in enumerate(given["changes"], 1):
        rule.configure_train(number, ArrayRecord({"w": Array(model)}), ConfigRecord(), None)
        replies = list(map(reply, model + changes, given["samples"].tolist()))
        model = rule.aggregate_train(number, replies)[0]["w"].numpy().astype(np.float32)
    results[name] = model
np.savez(sys.argv[2], **results)
