"""Runs a promoted model in ONNX Runtime. It needs neither torch nor emberfl.

python run_promoted.py graph.onnx HOME/models/JOB.safetensors inputs.npy outputs.npy
"""

import sys

import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import load_file


def open_session(graph_file, weights_file):
    """Call it again after each promotion. ONNX Runtime folds BatchNorm as the session opens."""
    graph, weights = onnx.load(graph_file, load_external_data=False), load_file(weights_file)
    for tensor in graph.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            array, shape = weights.get(tensor.name), tuple(tensor.dims)
            if array is None or array.shape != shape:
                raise ValueError(
                    f"{weights_file} has no {tensor.name} of shape {shape}; export the graph again"
                )
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )


if __name__ == "__main__":
    graph_file, weights_file, inputs, outputs = sys.argv[1:]
    session = open_session(graph_file, weights_file)
    np.save(outputs, session.run(None, {session.get_inputs()[0].name: np.load(inputs)})[0])
