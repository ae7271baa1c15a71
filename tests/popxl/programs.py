"""Build and run a main graph from a function."""

import numpy as np

import ipu_dynamo
import popxl
import popxl_addons as addons
from popxl import ops


def randn(*shape):
    return np.random.standard_normal(shape).astype(np.float32)


def build(function, *arrays, replicas=1):
    """A session, its inputs and its output streams. With several replicas, each array has one row for each."""
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        feeds = {popxl.h2d_stream(a.shape[replicas > 1 :], popxl.dtype.as_dtype(a)): a for a in arrays}
        results = function(*map(ops.host_load, feeds))
        streams = [addons.host_store(t) for t in (results if isinstance(results, (list, tuple)) else [results])]
    return popxl.Session(ir), feeds, streams


def run(function, *arrays, replicas=1, host_ops=False):
    session, feeds, streams = build(function, *arrays, replicas=replicas)
    with session, ipu_dynamo.profile() as profile:
        outputs = session.run(feeds)
    assert host_ops or not profile.host_ops
    return [outputs[stream] for stream in streams]


def graph_of(function, *args, **kwargs):
    return popxl.gir().create_graph(function, *args, **kwargs)


def gradients(function, *inputs, seed=None, **options):
    """The gradient of each input, given that of the one output: `seed`, or ones."""
    graph = graph_of(function, *inputs)
    site = ops.call_with_info(graph, *inputs)
    (output,) = site.outputs
    info = popxl.transforms.autodiff(graph, **options)
    seed = seed or popxl.constant(np.ones(output.shape), output.dtype)
    return ops.call(info.graph, seed, inputs_dict=info.inputs_dict(site))


def assert_close(actual, expected):
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected):
        wanted = wanted.detach().numpy() if hasattr(wanted, "detach") else np.asarray(wanted)
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
