"""Flower starts a new process for each message, so this one loads as little as it can."""

from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    if context.run_config["secure"]:
        from flwr.client.mod import secaggplus_mod

        return secaggplus_mod(message, context, _fit)
    state, samples = _trained(message.content["arrays"].to_numpy_ndarrays(), context)
    reply = {"arrays": ArrayRecord(state), "metrics": MetricRecord({"num-examples": samples})}
    return Message(RecordDict(reply), reply_to=message)


def _fit(message: Message, context: Context) -> Message:
    """SecAgg+ speaks only the older messages."""
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.compat.common import recorddict_compat as compat

    given = compat.recorddict_to_fitins(message.content, keep_input=False).parameters
    state, samples = _trained(parameters_to_ndarrays(given), context)
    parameters = ndarrays_to_parameters([tensor.numpy() for tensor in state.values()])
    result = FitRes(Status(Code.OK, ""), parameters, samples, {})
    return Message(compat.fitres_to_recorddict(result, keep_input=False), reply_to=message)


def _trained(arrays: list[np.ndarray], context: Context) -> tuple[dict, int]:
    import torch  # Three of the four exchanges of SecAgg+ do without it.
    from torch.nn import functional as F

    settings, shard = context.run_config, Path(context.node_config["data"])
    torch.set_num_threads(1)
    # Mapped, so that only the samples in use are read. The offsets skip the IDX headers.
    labels = np.memmap(shard / "train-labels-idx1-ubyte", mode="r", offset=8)
    images = np.memmap(shard / "train-images-idx3-ubyte", mode="r", offset=16)
    images = images.reshape(len(labels), 1, 28, 28)
    model = torch.load(settings["model"], weights_only=False, mmap=True)
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.from_numpy, arrays), strict=True)))
    shape = (settings["steps"], settings["batch-size"])
    for batch in np.random.default_rng().choice(len(labels), shape, replace=False):
        pixels = (torch.tensor(images[batch]) / 255 - settings["mean"]) / settings["deviation"]
        model.zero_grad()
        F.cross_entropy(model(pixels), torch.tensor(labels[batch]).long()).backward()
        # SGD by hand: torch.optim would import torch._dynamo in every round.
        for parameter in model.parameters():
            parameter.data.sub_(parameter.grad, alpha=settings["learning-rate"])
    return model.state_dict(), len(labels)
