"""Flower's own FedAvg with no evaluation. It reports each round's time and number of updates."""

import json
import time
from itertools import pairwise
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = context.run_config
    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_train_nodes=settings["devices"],
        min_available_nodes=settings["devices"],
        train_metrics_aggr_fn=lambda replies, _: MetricRecord({"updates": len(replies)}),
    )
    first = ArrayRecord(torch.load(settings["model"], weights_only=False).state_dict())
    moments: list[float] = []  # before the first round, and after each
    result = strategy.start(
        grid, first, settings["rounds"], evaluate_fn=lambda *_: moments.append(time.monotonic())
    )
    report = {
        "seconds": [end - start for start, end in pairwise(moments)],
        "updates": [metrics["updates"] for metrics in result.train_metrics_clientapp.values()],
    }
    draft = Path(f"{settings['report']}.partial")
    draft.write_text(json.dumps(report))
    draft.replace(settings["report"])
