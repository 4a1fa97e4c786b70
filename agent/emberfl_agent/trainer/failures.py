"""Sorts what went wrong into the kinds that may leave the device."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from emberfl_agent.task_params import BadParamsError
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.data_trouble import DataTrouble
from emberfl_shared.wire.troubles import ErrorKind

# torch reports these failed allocations as a plain RuntimeError.
_ALLOCATION_FAILURES = (
    "can't allocate memory",
    "out of memory",
    "std::bad_alloc",
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED",  # a Jetson, as it tries to describe the shortage
)
_NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"


class WorkError(EmberError):
    data: DataTrouble | None = None  # which may be its cause

    def __init__(self, kind: ErrorKind, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind

    def __reduce__(self) -> tuple[type["WorkError"], tuple[ErrorKind, str]]:
        return WorkError, (self.kind, str(self))  # so that it can leave a simulator's worker


class NoSamplesError(WorkError):
    def __init__(self, detail: str) -> None:
        super().__init__("no_samples", detail)


@contextmanager
def reading_data() -> Iterator[None]:
    try:
        yield
    except (WorkError, BadParamsError):
        raise
    except (EmberError, OSError) as error:
        if kind_of(error) != "task_error":
            raise
        raise WorkError("bad_data", str(error)) from error


def kind_of(error: BaseException) -> ErrorKind:
    if isinstance(error, WorkError):
        return error.kind
    if isinstance(error, BadParamsError):
        return "bad_params"
    if isinstance(error, ImportError):
        return "missing_package"
    code = error.errno if isinstance(error, OSError) else None
    if code in (errno.ENOSPC, errno.EDQUOT):
        return "disk_full"
    refused = isinstance(error, RuntimeError) and any(s in str(error) for s in _ALLOCATION_FAILURES)
    if refused or code == errno.ENOMEM or isinstance(error, MemoryError):
        return "out_of_memory"
    if isinstance(error, RuntimeError) and _NO_DETERMINISTIC_KERNEL in str(error):
        return "nondeterministic"
    return "task_error"


def detail_of(error: BaseException) -> str:
    text = (
        str(error) if isinstance(error, EmberError) else "".join(traceback.format_exception(error))
    )
    return text.encode(errors="backslashreplace").decode()  # A file name need not be UTF-8.
