"""This module lists a bucket's objects, a page at a time.

It asks for each page by the last key of the one before. The client would send the store's continuation
token instead, but some versions of SeaweedFS give a wrong one, and the listing then ends early with no error.
"""

from collections.abc import Iterator, Sequence

from minio import Minio
from minio.datatypes import Object, parse_list_objects

from lorimer.core.errors import InfrastructureError

_PAGE_SIZE = 1000


def list_objects(client: Minio, bucket: str, prefix: str, recursive: bool) -> Iterator[Object]:
    """Yield the objects below a prefix, or else its files and folders. A folder may come twice."""
    query = {
        "list-type": "2",
        "prefix": prefix,
        "delimiter": "" if recursive else "/",
        "encoding-type": "url",
        "max-keys": str(_PAGE_SIZE),
    }
    position: dict[str, str] = {}
    last_key = ""
    while True:
        # The client's public method does not say where a page ends.
        response = client._execute("GET", bucket, query_params={**query, **position})
        page, is_truncated, token, _ = parse_list_objects(response)
        yield from page
        if not is_truncated:
            return

        previous_key = last_key
        last_key = _find_last_key(page, recursive, previous_key)
        # S3 may return a page with nothing new, for example where many objects were deleted.
        is_further = last_key != previous_key
        if not (is_further or token):
            raise InfrastructureError(f"the store cut the listing of s3://{bucket}/{prefix} short")
        position = {"start-after": last_key} if is_further else {"continuation-token": str(token)}


def _find_last_key(page: Sequence[Object], recursive: bool, previous_key: str) -> str:
    keys = [previous_key, *(str(item.object_name) for item in page)]
    if recursive:
        return keys[-1]
    # A page's folders come after its files. Given a key that ends in a slash, SeaweedFS would list inside it.
    return max(key.removesuffix("/") for key in keys)
