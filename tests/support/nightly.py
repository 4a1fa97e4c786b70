"""Scripted devices that train a repeating job, a night at a time."""

from tests.support.scripted import PLAIN, ok, weights

DAY = 86_400


def start(server, **settings):
    server.start(**{"rounds": 5, "every": "24h", "quorum": 1, **PLAIN, **settings})


def train(server, devices, name="job"):
    """One round. Whoever else has been asked misses it."""
    number = devices[0].assignment().round
    for device in devices:
        scores = {"samples": 10, "metrics": {"accuracy": 1 - 1 / (number + 1.1)}}
        ok(device.deliver(weights(number), evaluation=scores, loss=1 / (number + 0.1)))
    if len(devices) < len(server.devices):
        server.call("POST", f"/jobs/{name}/rounds/{number}/close")
    server.settle()


def sleep(server, days):
    server.now += days * DAY
    server.settle()
