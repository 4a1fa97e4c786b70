"""Does a study's work on Ray."""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar
from unittest.mock import patch
from urllib.parse import urlsplit

from emberfl_shared.errors import EmberError

P = ParamSpec("P")
T = TypeVar("T")
_THIS_MACHINE = ("local", "localhost", "127.0.0.1", "::1")


class RayPool(Executor):
    def __init__(self) -> None:
        import ray

        self._remote: Any = ray.remote(_apply)
        self._pending: dict[Future[Any], Any] = {}  # with the references that keep their results
        self._closed = False
        self.workers = max(1, int(ray.cluster_resources().get("CPU", 1)))

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if self._closed:  # Ray would start itself again, with its own settings.
            raise RuntimeError("the pool has been shut down")
        future = Future[T]()
        reference = self._pending[future] = self._remote.remote(fn, args, kwargs)
        reference.future().add_done_callback(lambda done: self._settle(future, done))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Whatever is unfinished is given up: Ray ends a driver's tasks when it leaves."""
        self._closed = True
        for future in list(self._pending):
            future.cancel()

    def _settle(self, future: Future[T], done: Future[T]) -> None:
        self._pending.pop(future)
        with suppress(InvalidStateError):  # It was cancelled.
            if error := done.exception():
                cause = getattr(error, "cause", None)
                failure = cause if isinstance(cause, EmberError) else f"on Ray: {error}"
                future.set_exception(EmberError(str(failure)))
            else:
                future.set_result(done.result())


@contextmanager
def ray_pool(address: str, workers: int) -> Iterator[RayPool]:
    """Joins the cluster at `address`, or with "local" starts one of `workers` on loopback."""
    # Ray reads these as it is imported, and its processes inherit them.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    if urlsplit(address if "//" in address else f"//{address}").hostname in _THIS_MACHINE:
        # Despite its name, this is what keeps Ray to loopback on Linux too.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address == "local":
        # Looking for TPUs would ask a cloud's metadata server about them.
        options |= {"num_cpus": workers, "include_dashboard": False, "resources": {"TPU": 0}}
    try:
        # With no dashboard, all that Ray's API server runs is its usage reporter, which asks three
        # clouds' metadata servers where it is even when reporting is off. No setting stops that.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(address, **options)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise EmberError(f"cannot use Ray at {address}: {error}") from None
    try:
        with RayPool() as pool:
            yield pool
    finally:
        ray.shutdown()


def _apply(fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    return fn(*args, **kwargs)
