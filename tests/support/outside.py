"""Looking at an output from outside, also while ranks change it, without the code under test."""

import hashlib
import json
import os
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError

from support import servers


class Outside:
    """The files of a folder, or of a prefix in S3."""

    def __init__(self, place):
        self._folder = Path(place)
        self._client = servers.client(os.environ["AWS_ENDPOINT_URL"]) if place.startswith("s3://") else None
        self._bucket, _, self._prefix = place.removeprefix("s3://").partition("/")

    def names(self, folder=""):
        if not self._client:
            walk = os.walk(self._folder / folder)
            return [str(Path(root, name).relative_to(self._folder)) for root, _, names in walk for name in names]
        listed = self._client.list_objects_v2(Bucket=self._bucket, Prefix=f"{self._prefix}/{folder}")
        keys = [item["Key"] for item in listed.get("Contents", [])]
        return [key.removeprefix(f"{self._prefix}/") for key in keys if not key.endswith("/")]

    def read(self, name, tries=3):
        try:
            if not self._client:
                return (self._folder / name).read_bytes()
            return self._client.get_object(Bucket=self._bucket, Key=f"{self._prefix}/{name}")["Body"].read()
        except FileNotFoundError:
            return None
        except (BotoCoreError, ClientError) as error:
            if "NoSuchKey" in str(error):
                return None
            if not tries:
                raise
            return self.read(name, tries - 1)  # It was replaced during the download.

    def data_files(self):
        return {name: self.read(name) for name in self.names() if not name.startswith("_shardencode/")}

    def temporary_files(self):
        if not self._client:
            return self.names("_shardencode/partial")
        return self._client.list_multipart_uploads(Bucket=self._bucket, Prefix=f"{self._prefix}/").get("Uploads", [])

    def true_receipts(self):
        """Each one that stayed in place while its files were read. It must describe them."""
        receipts = []
        for name in self.names("_shardencode/receipts/"):
            if text := self.read(name):
                receipt = json.loads(text)
                found = {file["name"]: _identity(self.read(file["name"]), file) for file in receipt["files"]}
                if self.read(name) == text:
                    assert found == {file["name"]: (file["size"], file["sha256"]) for file in receipt["files"]}
                    receipts.append(receipt)
        return receipts


def _identity(data, file):
    head = file.get("head", 0)
    return data is not None and (len(data), hashlib.sha256(data[head:] + data[:head]).hexdigest())
