"""The benchmark. `scripts/benchmark --help` lists its flags. The peers read these settings as they are imported."""

import os
import sys
from pathlib import Path

# The peers take minutes to export and compile, so what they build is kept between runs.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ipu_dynamo_benchmark"
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(CACHE / "inductor"))

# Both runtimes report usage over the network unless told not to. OpenVINO uses a stub when this import fails.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
