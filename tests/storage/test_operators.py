"""Saved executables call these operators of ours by name. A later argument needs a default, and none may change."""

import pytest

import poptorch  # noqa: F401 (defines them)
from ipu_dynamo.storage.values import operator_named
from ipu_dynamo.torch_internals import schema

KEPT = {
    "ipu_dynamo.attention_with_dropout.default": "query key value mask seed dropout is_causal scale",
    "ipu_dynamo.attention_with_dropout_backward.default": (
        "upstream query key value out logsumexp mask seed dropout is_causal scale"
    ),
    "ipu_dynamo.ctc.default": "log_probs targets frames lengths blank",
    "ipu_dynamo.ctc_backward.default": "start upstream losses alphas log_probs targets frames lengths blank",
    "ipu_dynamo.opaque.default": "x",
    "ipu_dynamo.print_tensor.default": (
        "x title threshold edge_items line_width digits float_format separator opening closing"
    ),
    "poptorch.call_host.default": "key inputs like",
    "poptorch.ctc_beam_search.default": "log_probs lengths blank beam_width top_paths",
}


@pytest.mark.parametrize(("name", "arguments"), KEPT.items())
def test_an_operator_in_saved_programs_keeps_its_arguments(name, arguments):
    required = [
        argument.name for argument in schema(operator_named(name)).arguments if not argument.has_default_value()
    ]
    assert required == arguments.split()
