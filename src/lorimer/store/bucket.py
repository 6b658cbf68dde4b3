"""This module sends requests to one S3 bucket, with retries, and with errors that say what to change."""

import hashlib
import io
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import urlsplit

import certifi
import tenacity
import urllib3
from minio import Minio
from minio.commonconfig import CopySource
from minio.credentials import providers
from minio.deleteobjects import DeleteObject
from minio.error import InvalidResponseError, S3Error, ServerError

from lorimer.core.errors import InfrastructureError, InputError, first_line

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


class _TransientError(Exception):
    """A request failed in a way that a retry may fix. The message continues "the store at ..."."""


class _UnfinishedRequestError(Exception):
    """A request failed after S3 had answered 200, as it does at once for a long request."""


class Bucket:
    """A Bucket reads and writes objects. Its endpoint and keys come from the usual AWS_* variables."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._has_answered = False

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
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        try:
            self._client = Minio(
                url.netloc,
                secure=url.scheme == "https",
                region=region,
                http_client=http,
                credentials=self._credentials,
            )
        except ValueError as error:
            raise InputError(f"AWS_ENDPOINT_URL or AWS_REGION: {error}") from error

    def has(self, key: str) -> bool:
        try:
            self._send(lambda: self._client.stat_object(self.name, key))
        except FileNotFoundError:
            return False
        return True

    def list(self, prefix: str, recursive: bool) -> dict[str, datetime | None]:
        """Return the keys below a prefix, with the time each was written. A folder's key ends in a slash."""
        objects = self._send(lambda: [*self._client.list_objects(self.name, prefix, recursive)])
        return {str(item.object_name): item.last_modified for item in objects}

    def sizes(self, prefix: str, limit: int) -> Sequence[int]:
        """Return the sizes of the first `limit` objects below a prefix."""
        objects = self._send(lambda: [*islice(self._client.list_objects(self.name, prefix, True), limit)])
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
                result = self._client.copy_object(self.name, key, original)
            except ValueError as error:
                if "ETag" in str(error):
                    raise _UnfinishedRequestError from None
                raise
            if not result.etag:
                raise _UnfinishedRequestError

        self._send(attempt)

    def delete(self, keys: Iterable[str]) -> None:
        objects = [DeleteObject(key) for key in keys]

        def attempt() -> None:
            # The client deletes nothing until its result is iterated.
            for refusal in [*self._client.remove_objects(self.name, objects)]:
                if refusal.code in _TRANSIENT_CODES:
                    raise _UnfinishedRequestError
                if refusal.code != "NoSuchKey":
                    raise InputError(
                        f"s3://{self.name}/{refusal.name}: the store would not delete it: {refusal.code}"
                    )

        self._send(attempt)

    def check(self, prefix: str) -> None:
        """Raise if the keys are wrong or the bucket is missing.

        `has` cannot report those, because the reply to a HEAD request has no body.
        """
        self._send(lambda: next(self._client.list_objects(self.name, f"{prefix}.lorimer"), None))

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
            part_size = max(_PART_BYTES, math.ceil(size / _MAX_PARTS))
            if not self._client.put_object(self.name, key, file, size, part_size=part_size).etag:
                raise _UnfinishedRequestError

        self._send(attempt)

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
                remedy = "they must be able to list, read, write and delete there"
                return InputError(
                    f"{self._endpoint} denied access to {self.name}; check {_KEY_VARIABLES}: {remedy}"
                )
        return InputError(
            f"{self._endpoint} refused a request for {self.name}: {error.code}: {error.message}"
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
