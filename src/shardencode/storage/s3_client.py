"""One boto3 client a process, with one retry policy and a message for each way S3 says no."""

import base64
import functools
import hashlib
import os
import re
from collections.abc import Callable
from http.client import HTTPException
from typing import Any, TypeVar

import boto3
import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.retries import standard

from shardencode.errors import Error, ShardFailed, UsageError
from shardencode.storage.base import AccessDenied
from shardencode.storage.retry import Backoff

T = TypeVar("T")

_BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    urllib3.exceptions.HTTPError,
    HTTPException,
    OSError,
)
# Faults that pass, beside those that botocore knows.
_PASSING = {"InternalError", "IncompleteBody", "BadDigest", "ConditionalRequestConflict", "KMS.ThrottlingException"}
_PASSING_CHECKS = (standard.ThrottledRetryableChecker(), standard.TransientRetryableChecker())
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_WRONG_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "RequestTimeTooSkewed"}
_FULL = {"XMinioStorageFull", "QuotaExceeded", "InsufficientStorage", "507"}
_WANTS_MD5 = re.compile(r"Content-?MD5|Object ?Lock|'InvalidRequest'", re.IGNORECASE)
_ANSWERED: set[str] = set()  # The endpoints that are known to exist.


class Refused(ShardFailed):
    """An answer that some callers expect, such as a missing key."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """boto3's, with retries and plain errors."""

    def __init__(self, boto: Any, where: str, requester_pays: bool, retries: int) -> None:
        self._boto, self._where, self._retries = boto, where, retries
        self._extra = {"RequestPayer": "requester"} if requester_pays else {}
        self._wanting_md5: set[str] = set()  # Buckets.

    def assume_reachable(self) -> None:
        _ANSWERED.add(self._boto.meta.endpoint_url)

    def request(self, operation: str, **arguments: Any) -> Any:
        """One try, for use inside `retrying`."""
        send = functools.partial(getattr(self._boto, operation), **arguments, **self._extra)
        if "Body" not in arguments:
            return send()
        # Object Lock needs a checksum. Other buckets are spared the time, and directory buckets do not take this one.
        if arguments["Bucket"] not in self._wanting_md5:
            try:
                return send()
            except exceptions.ClientError as error:
                if not _WANTS_MD5.search(str(error.response.get("Error"))):
                    raise
        answer = send(ContentMD5=_content_md5(arguments["Body"]))
        self._wanting_md5.add(arguments["Bucket"])
        return answer

    def call(self, what: str, operation: str, **arguments: Any) -> Any:
        return self.retrying(what, lambda: self.request(operation, **arguments))

    def retrying(self, what: str, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
        """Try until it works. A try that moves `progress` on is free."""
        backoff = Backoff(what, self._retries)
        while True:
            before = progress()
            try:
                result = attempt()
                self.assume_reachable()
                return result
            except exceptions.ClientError as error:
                self.assume_reachable()
                cause = self._passing_cause(what, error)
            except _BROKEN_CONNECTION as error:
                cause = f"the connection to {self._boto.meta.endpoint_url} failed ({type(error).__name__})"
                has_answered = self._boto.meta.endpoint_url in _ANSWERED
                is_unreachable = isinstance(error, exceptions.EndpointConnectionError) and not has_answered
                if is_unreachable and backoff.failures == 3:  # More likely a wrong address than a fault that passes.
                    hint = f"Check the network and {self._where}.endpoint_url."
                    raise Error(f"cannot {what}: {cause}.\n{hint}") from None
            except exceptions.ParamValidationError:
                raise UsageError(f"cannot {what}: that is no valid bucket name. Check {self._where}.path.") from None
            except exceptions.BotoCoreError as error:
                raise Error(
                    f"cannot {what}: {error}.\nSet AWS credentials in the environment, name a profile in "
                    f"{self._where}.profile, or set {self._where}.anonymous = true for a public bucket."
                ) from None
            if progress() > before:
                backoff.failures = 0
            else:
                backoff.wait(cause)

    def _passing_cause(self, what: str, error: exceptions.ClientError) -> str:
        """Raise unless another try may help. S3's own message is left out, because it can quote the keys."""
        code = str(error.response.get("Error", {}).get("Code", ""))
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        start, where = f"cannot {what}", self._where
        if code in _FULL or status == 507:
            raise Error(f"{start}: the storage is full ({code}). Free some space and run again.") from None
        context = standard.RetryContext(1, parsed_response=error.response)
        is_passing = code in _PASSING or any(check.is_retryable(context) for check in _PASSING_CHECKS)
        if is_passing or status in (408, 429) or (status >= 500 and status != 501):
            return f"the server answered {status} {code}"
        if code == "NoSuchBucket":
            raise Error(f"{start}: the bucket does not exist. Create it, or correct {where}.path.") from None
        if code in _EXPIRED:
            raise Error(f"{start}: the session token has expired. Renew the credentials and run again.") from None
        if code in _WRONG_KEYS:
            raise Error(f"{start}: the credentials were rejected ({code}). Check the keys and the clock.") from None
        if code == "InvalidObjectState":
            raise ShardFailed(f"{start}: it is archived (Glacier). Restore it and run again.") from None
        if code.startswith("KMS.") or (status == 403 and "kms:" in str(error.response.get("Error"))):
            raise AccessDenied(
                f"{start}: the bucket's KMS key cannot be used ({code}). "
                "Check that the key is enabled, and that you have kms:GenerateDataKey and kms:Decrypt for it."
            ) from None
        if code in ("InvalidPart", "InvalidPartOrder"):
            lost = "so it no longer has a part as that was sent"
            raise Refused(f"{start}: the server answered {status} {code}, {lost}. Run again.", status) from None
        if status in (401, 403):
            raise AccessDenied(
                f"{start}: access is denied. Check the bucket's policy and {where}.profile; some buckets need "
                f"{where}.anonymous = true or {where}.requester_pays = true."
            ) from None
        raise Refused(f"{start}: the server answered {status} {code}. Check the keys of [{where}].", status) from None


def _content_md5(body: Any) -> str:
    data = body
    if not isinstance(body, bytes):
        body.seek(0)
        data = body.read()
        body.seek(0)
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def connect(where: str, requester_pays: bool, retries: int, *settings: Any) -> Client:
    try:
        # A connection must not cross a fork, as into a DataLoader's worker.
        boto = _boto_client(os.getpid(), os.environ.get("AWS_ENDPOINT_URL"), *settings)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise UsageError(f"cannot set up S3 for [{where}]: {error}. Check its profile and endpoint_url.") from None
    return Client(boto, where, requester_pays, retries)


@functools.cache
def _boto_client(
    _process: int,
    _default_endpoint: str | None,
    endpoint_url: str | None,
    profile: str | None,
    region: str | None,
    anonymous: bool,
    timeout: float,
) -> Any:
    config = Config(
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=128,
        connect_timeout=min(timeout, 15),
        read_timeout=timeout,
        # Some compatible stores refuse boto3's default checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        signature_version=UNSIGNED if anonymous else None,
    )
    session = boto3.Session(profile_name=profile, region_name=region)
    return session.client("s3", endpoint_url=endpoint_url, config=config)
