"""Stand-ins for the parts of the Hugging Face Hub that uploads and downloads use."""

import base64
import hashlib
import json

import pytest

from shardencode.export import hub_paths
from support.servers import Handler


def expect_loopback():
    from huggingface_hub import constants

    assert constants.ENDPOINT.startswith("http://127.0.0.1:")


def skip_if_withheld(model, *files):
    """A mirror of the Hub may lack a model. Any other fault fails the test, and none of shardencode's can skip it."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    for file in files:
        try:
            get_hf_file_metadata(hf_hub_url(model, file))
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in (403, 404):
                raise
            pytest.skip(f"the Hub answers {error.response.status_code} for {file} of {model}")


def commit_in_pairs():
    expect_loopback()
    from shardencode.export import hub_commits

    hub_commits.FILES_AT_ONCE = 2


def model_handler(folder, file_status=200):
    """Serves the folder as any model, at any revision."""

    class Serve(Handler):
        def serve(self):
            path = self.path.partition("?")[0]
            names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
            about = {"id": "me/model", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in names]}
            is_file = "/resolve/" in path
            if is_file and file_status != 200:
                self.answer(file_status, b"", {})
                return
            data = (folder / path.split("/", 5)[5]).read_bytes() if is_file else json.dumps(about).encode()
            self.answer(200, data, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": about["sha"]})

    return Serve


class Hub:
    def __init__(self):
        self.files, self.blobs, self.uploads, self.commits = {}, {}, 0, 0
        self.throttles = lambda path: False
        self.refuses_upload = lambda number: False
        hub = self

        class Serve(Handler):
            def serve(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if hub.throttles(self.path):
                    self.answer(429, b"{}", {"Retry-After": "1"})
                    return
                status, answer = hub.answer(self.path.partition("?")[0], body, f"http://{self.headers['Host']}")
                data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
                self.answer(status, data, dict.fromkeys(("ETag", "X-Repo-Commit"), hashlib.sha1(data).hexdigest()))

        self.handler = Serve

    def answer(self, path, body, url):
        if path.endswith("/repos/create"):
            return 200, {"url": f"{url}/datasets/me/set"}
        if "/tree/" in path:
            folders = {name.rpartition("/")[0] for name in self.files} - {""}
            listed = [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
            return 200, listed + [self._about(name, data) for name, data in self.files.items()]
        if "/resolve/" in path:
            return 200, self.files["README.md"]
        if "/preupload/" in path:
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = ["regular" if name.endswith((".md", ".json")) else "lfs" for name in names]
            return 200, {
                "files": [
                    {"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in zip(names, modes, strict=True)
                ]
            }
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for item in objects:
                if item["oid"] not in self.blobs:
                    item["actions"] = {"upload": {"href": f"{url}/blob/{item['oid']}"}}
            return 200, {"transfer": "basic", "objects": objects}
        if path.startswith("/blob/"):
            self.uploads += 1
            if self.refuses_upload(self.uploads):
                return 400, {"error": "refused"}
            self.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if "/commit/" in path:
            self.commits += 1
            for line in map(json.loads, body.splitlines()):
                kind, value = line["key"], line["value"]
                if kind == "deletedFile":
                    del self.files[value["path"]]
                elif kind != "header":
                    is_large = kind == "lfsFile"
                    self.files[value["path"]] = (
                        self.blobs[value["oid"]] if is_large else base64.b64decode(value["content"])
                    )
            return 200, {"commitUrl": f"{url}/datasets/me/set/commit/{'0' * 40}", "commitOid": "0" * 40}
        return (200, {}) if path.endswith("/validate-yaml") else (404, {"error": path})

    def _about(self, name, data):
        large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return {"type": "file", "path": name, "size": len(data), "oid": "0" * 40, "lfs": large}


def limit_folders():
    expect_loopback()
    hub_paths.MOST_IN_A_FOLDER = 4
