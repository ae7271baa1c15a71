import runpy
from pathlib import Path

import ipu_dynamo


def test_the_example_learns_the_digits_on_the_device():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "popxl_digits.py"))
    with ipu_dynamo.profile() as profile:
        assert example["main"]() > 0.95
    assert not profile.host_ops
