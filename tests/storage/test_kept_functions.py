"""The functions that `aot_compile` saved in each format still load. Without any for these versions, it is skipped."""

import pytest
import torch

import ipu_dynamo
from tests.oracle import assert_same, observe
from tests.storage.write_function import FOLDER, layer


@pytest.fixture
def one_thread():
    """PyTorch refuses a call with another count than the file's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.bin")), ids=lambda path: path.stem)
def test_a_kept_function_has_eagers_values_and_gradients(path, one_thread):
    with path.open("rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    args = torch.randn(2, 3), torch.randn(3, 4, requires_grad=True)
    with ipu_dynamo.profile() as profile:
        ours = observe(layer(), args, 1, True, lambda _: loaded)
    assert_same(ours, observe(layer(), args, gradients=True))
    assert len(profile.calls) == 2 and not profile.host_ops
