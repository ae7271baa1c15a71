"""A quick slice of `scripts/families`."""

import pytest
import torch
import transformers
from torch import nn

from tests.families.built import BUILT
from tests.families.checks import check_backward, check_forward, check_generation


@pytest.mark.parametrize("name", ["cnn-1d", "transposed-cnn", "dilated-cnn", "gru", "embedding-bags", "graph-network"])
def test_training_leaves_nothing_to_the_host(name):
    assert not check_backward(*BUILT[name]()).host_ops


@pytest.mark.parametrize("name", ["cnn-3d", "u-net", "lstm"])
def test_inference_leaves_nothing_to_the_host(name):
    assert not check_forward(*BUILT[name]()).host_ops


def test_generation_compiles_nothing_for_each_token():
    settings = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **settings))
    assert not check_generation(model.eval()).host_ops


def test_the_check_sees_a_small_error():
    class Differing(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1.0001 if torch.compiler.is_compiling() else 1)

    with pytest.raises(AssertionError, match="Tensor 0 is off"):
        check_forward(Differing(9, 9), (torch.randn(5, 9),))


def test_the_check_sees_what_dynamo_skips():
    class Partly(nn.Module):
        def forward(self, x):
            return torch.compiler.disable(torch.cos)(x.sin())

    assert check_forward(Partly(), (torch.randn(5),)).host_ops == {"cos": 1}
