"""Write a saved function in the present format: `python -m tests.storage.write_function`.

PyTorch loads it only under the same versions of itself and Python, which name its folder.
"""

import platform
from pathlib import Path
from unittest import mock

import torch

from ipu_dynamo.backend import saving

FOLDER = Path(__file__).parent / "functions" / f"torch-{torch.__version__}-python-{platform.python_version()}"
SOURCE = "def layer(x, weight):\n    return (x @ weight).tanh()\n"


def layer():
    """From a string, so that the file names no folder of its writer's."""
    names = {}
    exec(compile(SOURCE, "layer.py", "exec"), names)
    return names["layer"]


def write():
    args = torch.ones(2, 3), torch.ones(3, 4, requires_grad=True)
    torch.set_num_threads(1)
    with mock.patch.object(saving, "_image_of", return_value=b""):  # no other release would use it
        compiled = torch.compile(layer(), backend="ipu", fullgraph=True).aot_compile((args, {}))
    FOLDER.mkdir(parents=True, exist_ok=True)
    compiled.save_compiled_function(str(FOLDER / f"version_{saving.VERSION}.bin"))


if __name__ == "__main__":
    write()
