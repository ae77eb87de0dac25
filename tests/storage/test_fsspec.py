import functools

import pytest
from support import servers
from support.commands import cli
from support.data import probe, receipts


@pytest.mark.parametrize("scheme", ["memory", "s3a"])
def test_any_fsspec_url_works(source, out, bucket, scheme):
    import fsspec

    files, root = fsspec.filesystem(scheme, skip_instance_cache=True), f"{scheme}://{bucket.name}"
    files.put(str(source), f"{root}/in", recursive=True)
    cli("run", *probe(f"{root}/in", f"{root}/out"))
    cli("run", *probe(source, out))
    assert files.cat_file(f"{root}/out/00002.tar") == (out / "00002.tar").read_bytes()
    assert "3 of 3 shards sound" in cli("verify", f"{root}/out", "--deep").out


def test_a_web_server_is_an_input(source, out):
    from http.server import SimpleHTTPRequestHandler

    with servers.http_server(functools.partial(SimpleHTTPRequestHandler, directory=source)) as url:
        cli("run", *probe(url + "/{00000..00002}.tar", out))
    assert [receipt["written"] for receipt in receipts(out)] == [5, 5, 5]
