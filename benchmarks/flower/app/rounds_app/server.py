"""Flower's own FedAvg with no evaluation, plain or under SecAgg+.

It reports each round's time and number of updates.
"""

import json
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig, strategy, workflow
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

MOST_SAMPLES = 60_000

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = context.run_config
    first = ArrayRecord(torch.load(settings["model"], weights_only=False).state_dict())
    moments: list[float] = []  # before the first round, and after each
    run = _secure if settings["secure"] else _plain
    updates = run(grid, context, first, lambda *_: moments.append(time.monotonic()))
    report = {"seconds": [end - start for start, end in pairwise(moments)], "updates": updates}
    draft = Path(f"{settings['report']}.partial")
    draft.write_text(json.dumps(report))
    draft.replace(settings["report"])


def _plain(grid: Grid, context: Context, first: ArrayRecord, lap: Callable) -> list[int]:
    settings = context.run_config
    result = FedAvg(
        fraction_evaluate=0.0,
        min_train_nodes=settings["devices"],
        min_available_nodes=settings["devices"],
        train_metrics_aggr_fn=lambda replies, _: MetricRecord({"updates": len(replies)}),
    ).start(grid, first, settings["rounds"], evaluate_fn=lap)
    return [metrics["updates"] for metrics in result.train_metrics_clientapp.values()]


def _secure(grid: Grid, context: Context, first: ArrayRecord, lap: Callable) -> list[int]:
    devices, rounds = context.run_config["devices"], context.run_config["rounds"]
    averaging = strategy.FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=devices,
        min_available_clients=devices,
        initial_parameters=ndarrays_to_parameters(first.to_numpy_ndarrays()),
        evaluate_fn=lap,
        fit_metrics_aggregation_fn=lambda replies: {"updates": len(replies)},
    )
    legacy = LegacyContext(context, ServerConfig(num_rounds=rounds), averaging)
    masking = workflow.SecAggPlusWorkflow(devices, devices - 1, max_weight=MOST_SAMPLES)
    workflow.DefaultWorkflow(fit_workflow=masking)(grid, legacy)
    return [count for _, count in legacy.history.metrics_distributed_fit.get("updates", [])]
