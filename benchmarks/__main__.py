"""python -m benchmarks [NAME ...]"""

import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import hardware

NAMES = (
    "main_job",
    "no_models",
    "serial",
    "released",
    "traffic",
    "diffusion",
    "latency",
    "peer",
    "compact",
    "memory",
    "buckets",
    "video",
    "filtering",
    "joining",
    "reuse",
    "dedup",
    "bookkeeping",
    "taking_over",
    "many_ranks",
    "csv_chunks",
    "export",
    "loader",
)

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"no benchmark is named {unknown.pop()}. The choices are: {', '.join(NAMES)}")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1")
    print(hardware())
    results = []
    for name in sys.argv[1:] or NAMES:
        module = import_module(f"benchmarks.{name}")
        print(f"\n{name}: {module.__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            results.append(module.run(Path(folder)))
    sys.exit(not all(results))
