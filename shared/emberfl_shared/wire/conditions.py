"""What a device trains on, and what is amiss with work that goes on all the same."""

from typing import Literal

from emberfl_shared.fields import Count, Message
from emberfl_shared.wire.data_trouble import DataTrouble

Processor = Literal[
    "gpu",
    "cpu_chosen",
    "no_gpu",
    "torch_lacks_cuda",
    "gpu_unseen",
    "gpu_failed",
    "gpu_too_small",
    "gpu_inexact",
    "task_failed_on_gpu",
    "gpu_required",
]
TRAINS_ON: dict[Processor, str] = {
    "gpu": "the GPU",
    "cpu_chosen": "the CPU, as its owner has chosen",
    "no_gpu": "the CPU, as its torch finds no GPU",
    "torch_lacks_cuda": "the CPU, as its torch was built without CUDA",
    "gpu_unseen": "the CPU, as the agent cannot open its GPU",
    "gpu_failed": "the CPU, as a test step fails on its GPU",
    "gpu_too_small": "the CPU, as the task ran out of memory on its GPU",
    "gpu_inexact": (
        "the CPU, as the job is reproducible and an operation of the task does not repeat on a GPU"
    ),
    "task_failed_on_gpu": "the CPU, as the task failed on its GPU",
    "gpu_required": "nothing, as it is set to use a GPU and cannot",
}
AS_EXPECTED: tuple[Processor, ...] = ("gpu", "cpu_chosen", "no_gpu")


def unit_of(processor: Processor | None) -> str | None:
    """In a word. A newer agent may know others."""
    if processor in (None, "gpu_required"):
        return None
    return "GPU" if processor == "gpu" else "CPU" if processor in TRAINS_ON else processor


class Concerns(Message):
    """Of one round's training."""

    data: DataTrouble | None = None
    outside_parameters: Count = 0  # that the optimizer trains, and the model lacks
    inexact: bool = False  # Its GPU used kernels whose results vary from run to run.
    lost_local: bool = False  # Its local tensors were gone, and began anew.

    def warnings(self, task: str) -> dict[str, str | None]:
        """By subject. None means that all is well with it."""
        outside = (
            f"It trains parameters that are not in the model ({self.outside_parameters} of them), "
            "so they are not averaged or exported, and start afresh each round."
        )
        return {
            data_subject(task): self.data.sentence() if self.data else None,
            f"optimizer of {task}": outside if self.outside_parameters else None,
        }


def data_subject(task: str) -> str:
    return f"data of {task}"
