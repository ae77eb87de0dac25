LARGE = {"encoders__probe__filler": 700_000, "output__part_mb": 5}  # 2.8 MB a sample, so uploads are multipart.


def is_shard(request, method, side):
    return request.method == method and f"/{side}/" in request.path and ".tar" in request.path
