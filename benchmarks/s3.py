"""The tests' S3 server and proxy, for benchmarks."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tests.support import servers


@contextlib.contextmanager
def bucket_with(shards: list[Path], delay: float | None = None) -> Iterator[list[str]]:
    """The settings that reach s3://ready/in on loopback, with `delay` added to each request."""
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(servers.moto())
        client = servers.client(url)
        for shard in shards:
            client.put_object(Bucket="ready", Key=f"in/{shard.name}", Body=shard.read_bytes())
        if delay:
            url = stack.enter_context(servers.Proxy(url, delay)).url
        yield [f"input.endpoint_url={url}", f"output.endpoint_url={url}"]
