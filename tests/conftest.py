import gc
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import uuid

import pytest
from support import servers

# The shipped jobs name real buckets. No test may reach them, or the metadata service, or a real cluster.
for name in [name for name in os.environ if name.startswith(("AWS_", "SLURM_", "SBATCH_"))]:
    if not (name == "SLURM_CONF" and "WITH_SLURM_DIR" in os.environ):
        del os.environ[name]
os.environ.update(
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="dummy-access-key",
    AWS_SECRET_ACCESS_KEY="dummy-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    OMP_NUM_THREADS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
)
os.environ.setdefault("SLURM_CONF", os.devnull)

_NOT_QUICK = {"slow", "hub", "slurm", "kernels", "gpu"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that start a process, or are slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if not _NOT_QUICK & {marker.name for marker in item.iter_markers()}]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through torch and transformers.


@pytest.fixture(scope="session", autouse=True)
def only_this_process_if_quick(request):
    """A test is skipped at the moment that it would start a program or a server."""
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("quick"):
            patch.setattr(subprocess.Popen, "_execute_child", lambda *_: pytest.skip("it starts a program"))
            patch.setattr(multiprocessing.process.BaseProcess, "start", lambda _: pytest.skip("it starts a process"))
        yield


@pytest.fixture(autouse=True)
def workers_only_where_they_matter(request, monkeypatch):
    """Forking this large process takes longer than most runs, so they prepare samples in a thread."""
    needs_them = request.path.parent.name in ("pipeline", "jobs") or request.node.get_closest_marker("slow")
    if request.config.getoption("quick") or not (needs_them or request.node.get_closest_marker("gpu")):
        monkeypatch.setattr("shardencode.pipeline.rank._worker_count", lambda work, _: work.setup.job.run.workers or 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("gpu") or item.get_closest_marker("may_be_withheld")
    if report.skipped and os.environ.get("CI") and not may_skip:
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def process_log(monkeypatch):
    """What the test's processes printed, which pytest shows if it fails."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        monkeypatch.setenv("TEST_PROCESS_LOG", log.name)
        yield
        print(log.read(), end="")


@pytest.fixture(scope="session")
def moto_url():
    with servers.moto() as url:
        yield url


@pytest.fixture(scope="session")
def seaweed_url(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not installed")
    with servers.seaweed(tmp_path_factory.mktemp("seaweed")) as url:
        yield url


class Bucket:
    def __init__(self, endpoint):
        self.endpoint, self.client, self.name = endpoint, servers.client(endpoint), f"test-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name)

    def upload(self, folder, prefix="in"):
        for path in folder.rglob("*"):
            if path.is_file():
                key = f"{prefix}/{path.relative_to(folder)}"
                self.client.put_object(Bucket=self.name, Key=key, Body=path.read_bytes())
        return f"{self.url}/{prefix}"

    def data_files(self, prefix="out"):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=f"{prefix}/").get("Contents", [])
        keys = [item["Key"] for item in listed if "_shardencode" not in item["Key"]]
        return {k[len(prefix) + 1 :]: self.client.get_object(Bucket=self.name, Key=k)["Body"].read() for k in keys}

    def open_uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


@pytest.fixture
def bucket(moto_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_url)
    return Bucket(moto_url)


@pytest.fixture
def seaweed_bucket(seaweed_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", seaweed_url)
    return Bucket(seaweed_url)


@pytest.fixture
def place(request, out, monkeypatch):
    """An output's location, for the parameter "folder" or "seaweed". There a new bucket would cost seconds."""
    if request.param == "folder":
        return str(out)
    monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("seaweed_url"))
    return f"s3://ready/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def proxy(bucket, monkeypatch):
    with servers.Proxy(bucket.endpoint) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.url)
        yield running


@pytest.fixture
def source(tmp_path):
    from support.data import write_shards

    return write_shards(tmp_path / "in")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
