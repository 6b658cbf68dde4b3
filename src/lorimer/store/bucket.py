"""One S3 bucket, with retries, and with errors that say what to change."""

import hashlib
import io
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
_MOST_PARTS = 10_000
# The waits add up to about 90 s, which is long enough for a store to restart.
_MAX_ATTEMPTS = 10
_BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=30)
# A store that has never answered is more likely to have the wrong address.
_FIRST_CONTACT_ATTEMPTS = 5
_PASSING_CODES = {"InternalError", "RequestTimeout", "ServiceUnavailable", "SlowDown", "NoSuchUpload"}
_PASSING_STATUSES = (429, 500, 502, 503, 504)
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
)
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_WHERE = "(on a cluster, in the Secret lorimer-credentials)"


class _TransientError(Exception):
    """A request failed in a way that a retry may fix. The message continues "the store at ..."."""


class _Unfinished(Exception):
    """S3 answers a long request with 200 at once, and puts an error in the body if it then fails."""


class Bucket:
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
            # So that one part's hiccup spares the file.
            retries=urllib3.Retry(
                2, redirect=False, status_forcelist=_PASSING_STATUSES, raise_on_status=False
            ),
        )
        self._keys = _keys(http)
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        try:
            self._client = Minio(
                url.netloc,
                secure=url.scheme == "https",
                region=region,
                http_client=http,
                credentials=self._keys,
            )
        except ValueError as error:
            raise InputError(f"AWS_ENDPOINT_URL or AWS_REGION: {error}") from error

    def has(self, key: str) -> bool:
        try:
            self._ask(lambda: self._client.stat_object(self.name, key))
        except FileNotFoundError:
            return False
        return True

    def list(self, prefix: str, recursive: bool) -> dict[str, datetime | None]:
        """Keys with the times they were written. A folder's ends in a slash."""
        found = self._ask(lambda: [*self._client.list_objects(self.name, prefix, recursive)])
        return {str(one.object_name): one.last_modified for one in found}

    def sizes(self, prefix: str, most: int) -> Sequence[int]:
        """Return the sizes of the first `most` objects below a prefix."""
        found = self._ask(lambda: [*islice(self._client.list_objects(self.name, prefix, True), most)])
        return [one.size or 0 for one in found]

    def size(self, key: str) -> int:
        return self._ask(lambda: self._client.stat_object(self.name, key)).size or 0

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

        return self._ask(attempt)

    def put(self, key: str, data: bytes) -> None:
        self._upload(key, io.BytesIO(data), len(data))

    def put_file(self, key: str, path: Path) -> None:
        with path.open("rb") as file:
            self._upload(key, file, path.stat().st_size)

    def copy(self, source: str, key: str) -> None:
        def attempt() -> None:
            try:
                made = self._client.copy_object(self.name, key, CopySource(self.name, source))
            except ValueError as error:
                raise _Unfinished if "ETag" in str(error) else error from None
            if not made.etag:
                raise _Unfinished

        self._ask(attempt)

    def delete(self, keys: Iterable[str]) -> None:
        doomed = [DeleteObject(key) for key in keys]

        def attempt() -> None:
            # The client deletes nothing until its answer is read.
            for refusal in [*self._client.remove_objects(self.name, doomed)]:
                if refusal.code in _PASSING_CODES:
                    raise _Unfinished
                if refusal.code != "NoSuchKey":
                    raise InputError(
                        f"s3://{self.name}/{refusal.name}: the store would not delete it: {refusal.code}"
                    )

        self._ask(attempt)

    def check(self, prefix: str) -> None:
        """The answer to HEAD has no body, so `has` cannot tell wrong keys or a missing bucket."""
        self._ask(lambda: next(self._client.list_objects(self.name, f"{prefix}.lorimer"), None))

    def _download(self, key: str, file: BinaryIO, offset: int = 0, length: int = 0) -> None:
        def attempt() -> None:
            file.seek(0)
            file.truncate()
            with closing(self._client.get_object(self.name, key, offset, length)) as response:
                shutil.copyfileobj(response, file, 1 << 20)

        self._ask(attempt)

    def _upload(self, key: str, file: BinaryIO, size: int) -> None:
        def attempt() -> None:
            file.seek(0)
            part = max(_PART_BYTES, -(-size // _MOST_PARTS))
            if not self._client.put_object(self.name, key, file, size, part_size=part).etag:
                raise _Unfinished

        self._ask(attempt)

    def _ask(self, request: Callable[[], T]) -> T:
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
            return retrying(self._ask_once, request)
        except _TransientError as error:
            advice = "" if self._has_answered else "; check AWS_ENDPOINT_URL"
            raise InfrastructureError(f"the store at {self._endpoint} {error}{advice}") from None

    def _ask_once(self, request: Callable[[], T]) -> T:
        """Send a request, and translate the client's errors into ours."""
        try:
            answer = request()
        except S3Error as error:
            if self._may_pass(error):
                raise _TransientError(f"answered {error.code}") from None
            raise self._refusal(error) from None
        except (urllib3.exceptions.HTTPError, ServerError, InvalidResponseError) as error:
            cause = getattr(error, "reason", None) or error
            if "CERTIFICATE_VERIFY_FAILED" in str(cause):
                remedy = "name the file of its authority in AWS_CA_BUNDLE"
                raise InputError(f"the certificate of {self._endpoint} is not trusted; {remedy}") from None
            raise _TransientError(f"did not answer as S3 does: {first_line(cause)[:200]}") from None
        except _Unfinished:
            raise _TransientError("did not finish a request that it had taken") from None
        except ValueError as error:
            # A failed request for a role's keys quotes its address, which holds the role's token.
            problem = re.sub(r"\?\S+", "", str(error))
            if re.search(r"status code (429|5\d\d)", problem):
                raise _TransientError(f"could not be given keys: {problem}") from None
            raise InputError(f"s3://{self.name}: {problem}") from None

        self._has_answered = True
        return answer

    def _may_pass(self, error: S3Error) -> bool:
        """A role's keys can expire during a request, and are then renewed. To HEAD, that is a BadRequest."""
        is_renewed = isinstance(self._keys, providers.IamAwsProvider)
        has_expired = is_renewed and error.code in ("ExpiredToken", "BadRequest")
        return has_expired or error.code in _PASSING_CODES or error.response.status >= 500

    def _refusal(self, error: S3Error) -> Exception:
        match error.code:
            case "NoSuchKey":
                self._has_answered = True
                return FileNotFoundError(f"s3://{self.name}/{error.object_name}")
            case "NoSuchBucket":
                return InputError(f"{self._endpoint} has no bucket {self.name}; create it, or name another")
            case "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken":
                return InputError(f"{self._endpoint} refused the keys ({error.code}); check {_KEYS} {_WHERE}")
            case "AccessDenied":
                wanted = "they must be able to list, read, write and delete there"
                return InputError(f"{self._endpoint} denied access to {self.name}; check {_KEYS}: {wanted}")
        return InputError(
            f"{self._endpoint} refused a request for {self.name}: {error.code}: {error.message}"
        )


def _keys(http: urllib3.PoolManager) -> providers.Provider:
    """A cloud's metadata address is asked only when the platform has named one."""
    if os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SECRET_ACCESS_KEY"):
        return providers.EnvAWSProvider()
    if any(map(os.environ.get, _ROLE_VARIABLES)):
        return providers.IamAwsProvider(http_client=http)
    try:
        (profile := providers.AWSConfigProvider()).retrieve()
    except ValueError:
        raise InputError(f"an s3:// location needs {_KEYS} {_WHERE}") from None
    return profile
