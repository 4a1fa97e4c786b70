"""Exports a job's network to ONNX without its weights. Run it once, on a machine with torch.

python export_graph.py job.toml graph.onnx 3 112 112    # the shape of one sample
"""

import argparse
from pathlib import Path

import onnx
import torch

from emberfl_agent import Context
from emberfl_agent.trainer.loading import load_task, make_task
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import read_toml
from emberfl_shared.statistics.model_notes import read as read_notes


def export_graph(model, shape, path):
    program = torch.onnx.export(
        model.eval(),
        (torch.zeros(2, *shape),),
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        dynamo=True,
        # The optimizer would fold each BatchNorm into its convolution. The graph's tensors would
        # then no longer be those of a promoted file, though they would keep their names.
        optimize=False,
    )
    graph, promoted = program.model_proto, model.state_dict()
    for tensor in graph.graph.initializer:
        if tensor.name in promoted:  # Emptied, so that untrained weights can never be run.
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
    Path(path).write_bytes(graph.SerializeToString())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", type=Path)
    parser.add_argument("graph")
    parser.add_argument("shape", type=int, nargs="+")
    parser.add_argument("--task", metavar="FILE.py:Class", help="for a task of your own")
    parser.add_argument("--model", type=argparse.FileType("rb"), help="one with the statistics")
    given = parser.parse_args()
    job = JobSpec(**read_toml(given.job))
    notes = given.model and read_notes(given.model)
    if job.statistics and not notes:
        parser.error("the job has statistics; give --model a file from `emberfl job export`")
    context = Context(statistics=notes.statistics) if notes else Context()
    task = make_task(load_task(given.task or job.task), job.recipe(), context=context)
    export_graph(task.model(), given.shape, given.graph)
