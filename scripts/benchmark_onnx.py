"""Time a text encoder's ONNX file in `popart.InferenceSession` and in onnxruntime, in alternating rounds."""

import argparse
import os
import statistics
import time
from collections.abc import Callable

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Otherwise onnxruntime reports usage over the network.

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download

import ipu_dynamo
import popart

# Each side's idle threads spin for a while after its turn, and would slow the other's.
PAUSE_SECONDS = 0.3


def median_seconds(run: Callable[[], object], calls: int) -> float:
    time.sleep(PAUSE_SECONDS)
    run()
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="an ONNX file; by default Xenova/all-MiniLM-L6-v2 is downloaded")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calls", type=int, default=20)
    arguments = parser.parse_args()
    path = arguments.model or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    theirs = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    ids = np.random.default_rng(0).integers(1000, 20000, (arguments.batch, arguments.tokens))
    mask = np.ones_like(ids)
    mask[:, arguments.tokens * 7 // 8 :] = 0
    offered = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    feeds = {each.name: offered[each.name] for each in theirs.get_inputs()}
    output = theirs.get_outputs()[0].name

    start = time.perf_counter()
    shapes = popart.InputShapeInfo()
    for name, array in feeds.items():
        shapes.add(name, popart.TensorInfo(array))
    ours = popart.InferenceSession(path, popart.DataFlow(1, [output]), popart.DeviceManager().createCpuDevice(), shapes)
    ours.prepareDevice()
    print(f"loaded and compiled in {time.perf_counter() - start:.1f} s; threads: {torch.get_num_threads()}")
    anchors = ours.initAnchorArrays()
    step_io = popart.PyStepIO({name: array.astype(np.int32) for name, array in feeds.items()}, anchors)

    with ipu_dynamo.profile() as profile:
        ours.run(step_io)
    (expected,) = theirs.run([output], feeds)
    print(f"largest difference: {np.abs(anchors[output] - expected).max():.1e}; host ops: {dict(profile.host_ops)}")
    np.testing.assert_allclose(anchors[output], expected, rtol=1e-4, atol=1e-4)

    runs = {"popart": lambda: ours.run(step_io), "onnxruntime": lambda: theirs.run([output], feeds)}
    rounds = [[median_seconds(run, arguments.calls) for run in runs.values()] for _ in range(arguments.rounds)]
    for name, times in zip(runs, zip(*rounds)):
        print(f"{name}: {statistics.median(times) * 1e3:.2f} ms ({min(times) * 1e3:.2f} to {max(times) * 1e3:.2f})")
    print(f"speed against onnxruntime: {statistics.median(other / own for own, other in rounds):.2f}x")


if __name__ == "__main__":
    main()
