"""This module sends requests to one S3 bucket, with retries, and with errors that say what to change."""

import hashlib
import io
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeVar, cast
from urllib.parse import urlsplit

import certifi
import tenacity
import urllib3
from minio import Minio
from minio.commonconfig import CopySource
from minio.credentials import providers
from minio.deleteobjects import DeleteObject
from minio.error import InvalidResponseError, S3Error, ServerError
from minio.helpers import MAX_PART_SIZE

from lorimer.core.errors import InfrastructureError, InputError, first_line
from lorimer.store.listing import list_objects

T = TypeVar("T")

PARALLEL_FILES = 8
_PART_BYTES = 32 << 20
_MAX_PARTS = 10_000
# The waits add up to about 90 s, which is long enough for a store to restart.
_MAX_ATTEMPTS = 10
_BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=30)
# A store that has never answered is more likely to have the wrong address.
_FIRST_CONTACT_ATTEMPTS = 5
_TRANSIENT_CODES = {"InternalError", "RequestTimeout", "ServiceUnavailable", "SlowDown", "NoSuchUpload"}
_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
)
_KEY_VARIABLES = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_WHERE_KEYS_GO = "(on a cluster, in the Secret lorimer-credentials)"
# Some versions of SeaweedFS describe an empty folder as if it were an object, with this header.
_FOLDER_HEADER = "Seaweed-X-Amz-Implicit-Dir"
_DEFAULT_REGION = "us-east-1"
_PROFILE_PREFIXES = (
    "a Kubeflow profile's keys work only under s3://mlpipeline/private/NAMESPACE/, and under "
    "private-artifacts/NAMESPACE/, shared/ and artifacts/ in that bucket"
)


class AccessDenied(InputError):
    """The store knows the keys, but does not allow them this request."""


class _TransientError(Exception):
    """A request failed in a way that a retry may fix. The message continues "the store at ..."."""


class _UnfinishedRequestError(Exception):
    """A request failed after S3 had answered 200, as it does at once for a long request."""


class Bucket:
    """A Bucket reads and writes objects. Its endpoint and keys come from the usual AWS_* variables.

    It needs no rights on the bucket as a whole, only on the objects under `prefix`.
    """

    def __init__(self, name: str, prefix: str = "") -> None:
        self.name = name
        self._prefix = prefix
        self._has_answered = False
        self._may_delete_in_bulk = True

        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        self._endpoint = (endpoint or "https://s3.amazonaws.com").strip().rstrip("/")
        url = urlsplit(self._endpoint)
        if url.scheme not in ("http", "https") or not url.hostname or url.path or url.username:
            raise InputError("AWS_ENDPOINT_URL should be like https://host:9000, with no path or password")

        http = urllib3.PoolManager(
            timeout=urllib3.Timeout(connect=5, read=120),
            maxsize=4 * PARALLEL_FILES,
            ca_certs=os.environ.get("AWS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or certifi.where(),
            # These quick retries keep one failed part from restarting the upload of a whole file.
            retries=urllib3.Retry(
                2, redirect=False, status_forcelist=_TRANSIENT_STATUSES, raise_on_status=False
            ),
        )
        self._credentials = _find_credentials(http)
        self._region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        self._connect = partial(
            Minio, url.netloc, secure=url.scheme == "https", http_client=http, credentials=self._credentials
        )
        try:
            self._client = self._connect(region=self._region)
        except ValueError as error:
            raise InputError(f"AWS_ENDPOINT_URL or AWS_REGION: {error}") from error

    def has(self, key: str) -> bool:
        try:
            found = self._send(lambda: self._client.stat_object(self.name, key))
        except FileNotFoundError:
            return False
        return _FOLDER_HEADER not in (found.metadata or {})

    def list(self, prefix: str, recursive: bool) -> dict[str, datetime | None]:
        """Return the keys below a prefix, with the time each was written. A folder's key ends in a slash."""
        objects = self._send(lambda: [*list_objects(self._client, self.name, prefix, recursive)])
        return {str(item.object_name): item.last_modified for item in objects}

    def sizes(self, prefix: str, limit: int) -> Sequence[int]:
        """Return the sizes of the first `limit` objects below a prefix."""
        objects = self._send(lambda: [*islice(list_objects(self._client, self.name, prefix, True), limit)])
        return [item.size or 0 for item in objects]

    def size(self, key: str) -> int:
        return self._send(lambda: self._client.stat_object(self.name, key)).size or 0

    def get(self, key: str, offset: int = 0, length: int = 0) -> bytes:
        data = io.BytesIO()
        self._download(key, data, offset, length)
        return data.getvalue()

    def get_file(self, key: str, path: Path) -> None:
        with path.open("wb") as file:
            self._download(key, file)

    def sha256(self, key: str) -> str:
        def attempt() -> str:
            with closing(self._client.get_object(self.name, key)) as response:
                return hashlib.file_digest(response, "sha256").hexdigest()

        return self._send(attempt)

    def put(self, key: str, data: bytes) -> None:
        self._upload(key, io.BytesIO(data), len(data))

    def put_file(self, key: str, path: Path) -> None:
        with path.open("rb") as file:
            self._upload(key, file, path.stat().st_size)

    def copy(self, source: str, key: str, source_bucket: str | None = None) -> None:
        original = CopySource(source_bucket or self.name, source)

        def attempt() -> None:
            try:
                if not self._client.copy_object(self.name, key, original).etag:
                    raise _UnfinishedRequestError
            except ValueError as error:
                if "ETag" in str(error):
                    raise _UnfinishedRequestError from None
                # Older SeaweedFS dates a finished copy in nanoseconds, which the client cannot parse.
                if not str(error).startswith("time data"):
                    raise
                self._finish_large_copy(original, key)

        self._send(attempt)

    def delete(self, keys: Iterable[str]) -> None:
        """Delete these objects, of which some may be missing."""
        keys = [*keys]
        if len(keys) > 1 and self._may_delete_in_bulk:
            try:
                self._send(partial(self._delete_in_bulk, keys))
                return
            except AccessDenied:  # SeaweedFS before 4.32 allows it only with rights on the whole bucket
                self._may_delete_in_bulk = False

        def delete_one(key: str) -> None:
            with suppress(FileNotFoundError):
                self._send(lambda: self._client.remove_object(self.name, key))

        if len(keys) == 1:  # a lock is also released while Python exits, when no thread can start
            delete_one(keys[0])
            return
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            [*pool.map(delete_one, keys)]

    def delete_tree(self, key: str) -> None:
        """Delete the object with this key, and all that are below it."""
        if self.list(f"{key}/", recursive=False):
            self.delete(self.list(f"{key}/", recursive=True))
            self._delete_empty_folder(key)
        else:
            self.delete([key])

    def check(self) -> None:
        """Raise if the keys are wrong, the bucket is missing or the prefix is denied.

        `has` cannot report those, because the reply to a HEAD request has no body.
        """

        def list_nothing() -> None:
            next(self._client.list_objects(self.name, f"{self._prefix}.lorimer"), None)

        try:
            self._send(list_nothing)
        except AccessDenied:
            if self._region:
                raise
            # The client has first asked for the bucket's region, which takes rights on the whole bucket.
            self._client = self._connect(region=_DEFAULT_REGION)
            self._send(list_nothing)

    def _finish_large_copy(self, original: CopySource, key: str) -> None:
        """Pass a file through this process, if it is copied in parts. The client gave up after the first."""
        size = self._client.stat_object(original.bucket_name, original.object_name).size or 0
        if size > MAX_PART_SIZE:
            with closing(self._client.get_object(original.bucket_name, original.object_name)) as response:
                self._put_stream(key, cast(BinaryIO, response), size)

    def _delete_in_bulk(self, keys: Sequence[str]) -> None:
        # The client deletes nothing until its result is iterated.
        for refusal in [*self._client.remove_objects(self.name, map(DeleteObject, keys))]:
            if refusal.code in _TRANSIENT_CODES:
                raise _UnfinishedRequestError
            if refusal.code == "AccessDenied":
                raise self._describe_denial()
            if refusal.code != "NoSuchKey":
                raise InputError(
                    f"s3://{self.name}/{refusal.name}: the store would not delete it: {refusal.code}"
                )

    def _delete_empty_folder(self, key: str) -> None:
        """Delete a folder that holds only folders. SeaweedFS has real ones, and goes on listing them."""
        for child in self.list(f"{key}/", recursive=False):
            if child.endswith("/") and child != f"{key}/":
                self._delete_empty_folder(child.removesuffix("/"))
        # If another process has just written there, older SeaweedFS answers 500, and no retry would help.
        with suppress(_TransientError, FileNotFoundError):
            self._send_once(lambda: self._client.remove_object(self.name, key))

    def _download(self, key: str, file: BinaryIO, offset: int = 0, length: int = 0) -> None:
        def attempt() -> None:
            file.seek(0)
            file.truncate()
            with closing(self._client.get_object(self.name, key, offset, length)) as response:
                shutil.copyfileobj(response, file, 1 << 20)

        self._send(attempt)

    def _upload(self, key: str, file: BinaryIO, size: int) -> None:
        def attempt() -> None:
            file.seek(0)
            self._put_stream(key, file, size)

        self._send(attempt)

    def _put_stream(self, key: str, stream: BinaryIO, size: int) -> None:
        part_size = max(_PART_BYTES, math.ceil(size / _MAX_PARTS))
        if not self._client.put_object(self.name, key, stream, size, part_size=part_size).etag:
            raise _UnfinishedRequestError

    def _send(self, request: Callable[[], T]) -> T:
        """Send a request, and retry it after transient failures."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            wait=_BACKOFF,
            stop=tenacity.stop_after_attempt(
                _MAX_ATTEMPTS if self._has_answered else _FIRST_CONTACT_ATTEMPTS
            ),
            reraise=True,
        )
        try:
            return retrying(lambda: self._send_once(request))
        except _TransientError as error:
            advice = "" if self._has_answered else "; check AWS_ENDPOINT_URL"
            raise InfrastructureError(f"the store at {self._endpoint} {error}{advice}") from None

    def _send_once(self, request: Callable[[], T]) -> T:
        """Send a request, and translate the client's errors into ours."""
        try:
            answer = request()
        except S3Error as error:
            if self._is_transient(error):
                raise _TransientError(f"answered {error.code}") from None
            raise self._translate_error(error) from None
        except (urllib3.exceptions.HTTPError, ServerError, InvalidResponseError) as error:
            cause = getattr(error, "reason", None) or error
            if "CERTIFICATE_VERIFY_FAILED" in str(cause):
                remedy = "name the file of its authority in AWS_CA_BUNDLE"
                raise InputError(f"the certificate of {self._endpoint} is not trusted; {remedy}") from None
            raise _TransientError(f"did not answer as S3 does: {first_line(cause)[:200]}") from None
        except _UnfinishedRequestError:
            raise _TransientError("did not finish a request that it had taken") from None
        except ValueError as error:
            # A failed request for a role's keys quotes its address, which holds the role's token.
            problem = re.sub(r"\?\S+", "", str(error))
            if re.search(r"status code (429|5\d\d)", problem):
                raise _TransientError(f"could not be given keys: {problem}") from None
            raise InputError(f"s3://{self.name}: {problem}") from None

        self._has_answered = True
        return answer

    def _is_transient(self, error: S3Error) -> bool:
        # A role's keys can expire during a request, and are then renewed. A HEAD request gets BadRequest.
        uses_role = isinstance(self._credentials, providers.IamAwsProvider)
        has_expired = uses_role and error.code in ("ExpiredToken", "BadRequest")
        return has_expired or error.code in _TRANSIENT_CODES or error.response.status >= 500

    def _translate_error(self, error: S3Error) -> Exception:
        match error.code:
            case "NoSuchKey":
                self._has_answered = True
                return FileNotFoundError(f"s3://{self.name}/{error.object_name}")
            case "NoSuchBucket":
                return InputError(f"{self._endpoint} has no bucket {self.name}; create it, or name another")
            case "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken":
                return InputError(
                    f"{self._endpoint} refused the keys ({error.code}); "
                    f"check {_KEY_VARIABLES} {_WHERE_KEYS_GO}"
                )
            case "AccessDenied":
                return self._describe_denial()
            case "AuthorizationHeaderMalformed" | "PermanentRedirect":
                return InputError(f"{self._endpoint}: {error.message}; set AWS_REGION to that of {self.name}")
        return InputError(
            f"{self._endpoint} refused a request for {self.name}: {error.code}: {error.message}"
        )

    def _describe_denial(self) -> AccessDenied:
        return AccessDenied(
            f"{self._endpoint} denied access to s3://{self.name}/{self._prefix}; choose a place where these "
            f"keys may list, read, write and delete ({_PROFILE_PREFIXES})"
        )


def _find_credentials(http: urllib3.PoolManager) -> providers.Provider:
    """Return the source of the keys: variables, a cloud role, or the AWS profile.

    A cloud's metadata address is contacted only when the platform has named one in a variable.
    """
    if os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SECRET_ACCESS_KEY"):
        return providers.EnvAWSProvider()
    if any(map(os.environ.get, _ROLE_VARIABLES)):
        return providers.IamAwsProvider(http_client=http)

    profile = providers.AWSConfigProvider()
    try:
        profile.retrieve()
    except ValueError:
        raise InputError(f"an s3:// location needs {_KEY_VARIABLES} {_WHERE_KEYS_GO}") from None
    return profile
