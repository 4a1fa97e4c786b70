"""FedAvg in Flower's simulation engine. It runs in Flower's environment, without emberfl.

`main` is called from an import, so that Ray's actors keep this module, and its model, loaded.
"""

import json
import os
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from clocks import Laps
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch.nn import functional as F

SETTINGS = json.loads(os.environ["BENCHMARK_SETTINGS"])
client, server = ClientApp(), ServerApp()


@cache
def loaded() -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    torch.set_num_threads(1)
    return torch.load(SETTINGS["inputs"], weights_only=False)


@client.train()
def train(message: Message, context: Context) -> Message:
    model, images, labels = loaded()
    own = np.arange(context.node_config["partition-id"], len(labels), SETTINGS["devices"])
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=SETTINGS["learning_rate"])
    for batch in np.random.default_rng().choice(own, (SETTINGS["steps"], SETTINGS["batch_size"])):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    arrays, metrics = ArrayRecord(model.state_dict()), MetricRecord({"num-examples": len(own)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def serve(grid: Grid, _: Context) -> None:
    cohort = SETTINGS["devices_per_round"]
    strategy = FedAvg(
        fraction_train=cohort / SETTINGS["devices"],
        fraction_evaluate=0.0,
        min_train_nodes=cohort,
        train_metrics_aggr_fn=lambda replies, _: MetricRecord({"updates": len(replies)}),
    )
    laps = Laps()
    first = ArrayRecord(loaded()[0].state_dict())
    result = strategy.start(grid, first, SETTINGS["rounds"], evaluate_fn=laps)
    updates = [metrics["updates"] for metrics in result.train_metrics_clientapp.values()]
    assert updates == [cohort] * SETTINGS["rounds"], updates
    Path(SETTINGS["report"]).write_text(json.dumps(laps.seconds()))


def main() -> None:
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
        "init_args": {"address": "local", "num_cpus": SETTINGS["workers"], "resources": {"TPU": 0}},
    }
    # Or Ray would ask clouds' metadata servers where it is. See emberfl_simulator.ray_pool.
    with patch("ray._private.node.Node.start_api_server"):
        run_simulation(server, client, SETTINGS["devices"], backend_config=backend)
