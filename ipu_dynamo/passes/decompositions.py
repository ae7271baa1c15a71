"""Which ATen ops are rewritten into simpler ones while a graph is traced."""

from collections.abc import Callable, Collection

import torch

from ipu_dynamo.torch_internals import OpOverload, core_aten_decompositions

aten = torch.ops.aten


def decompositions(kept: Collection[OpOverload]) -> dict[OpOverload, Callable]:
    """Torch's core decompositions, less the ops that are `kept` whole."""
    table = dict(core_aten_decompositions())
    table.pop(aten._scaled_dot_product_flash_attention_for_cpu.default)
    return {op: rule for op, rule in table.items() if op not in kept}
