"""S3 operations on a shared client, which retries during a short outage and translates botocore's exceptions."""

import base64
import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import batched
from pathlib import Path
from threading import Event, Lock
from typing import Any

from raypipe.errors import AccessDeniedError, EndpointUnreachableError, InputError, StorageError

MAX_OUTAGE_ATTEMPTS = 60
OUTAGE_RETRY_DELAY_SECONDS = 2
MAX_DOWNLOAD_ATTEMPTS = 3
MAX_CONNECTIONS = 32
MAX_KEYS_PER_DELETE = 1000

_CREDENTIALS_HINT = (
    "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (or the profile or instance role), and their permissions."
)
_ACCESS_DENIED_CODES = {
    "403",
    "AccessDenied",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "SignatureDoesNotMatch",
}
_WRITE_CONFLICT_CODES = {"PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"}
_client_lock = Lock()
_outage_retries_enabled = Event()


def enable_outage_retries() -> None:
    """Retry during an outage from the first request on. For a worker, whose driver has already reached the endpoint."""
    _outage_retries_enabled.set()


def is_object(uri: str) -> bool:
    """Return whether an object has exactly this key."""
    with open_client(uri) as (client, bucket, key):
        # Unlike a HEAD request, a listing distinguishes a missing bucket and invalid credentials from a missing key.
        response = client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
    return any(entry["Key"] == key for entry in response.get("Contents", []))


def get_size_and_etag(uri: str) -> tuple[int, str]:
    """Return an object's size in bytes and its unquoted ETag."""
    with open_client(uri) as (client, bucket, key):
        response = client.head_object(Bucket=bucket, Key=key)
    return response["ContentLength"], response["ETag"].strip('"')


def list_objects(directory: str, recursive: bool) -> Iterator[tuple[str, int, str]]:
    """Yield the relative path, size and unquoted ETag of each object in `directory`.

    Unless `recursive`, each subdirectory is one entry, whose path ends in a slash.
    """
    options = {} if recursive else {"Delimiter": "/"}
    with open_client(directory) as (client, bucket, key):
        prefix = f"{key}/" if key else ""
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, **options):
            for entry in page.get("CommonPrefixes", []):
                yield entry["Prefix"].removeprefix(prefix), 0, ""
            for entry in page.get("Contents", []):
                yield entry["Key"].removeprefix(prefix), entry["Size"], entry["ETag"].strip('"')


def get_object(uri: str, **options: str) -> tuple[bytes, str]:
    """Return an object's content and quoted ETag. `options` are parameters of GetObject, such as `Range`."""
    from botocore import exceptions

    with open_client(uri) as (client, bucket, key):
        # boto3 retries a failed request, but not one whose response body is truncated.
        for _ in range(MAX_DOWNLOAD_ATTEMPTS):
            response = client.get_object(Bucket=bucket, Key=key, **options)
            with suppress(exceptions.HTTPClientError, exceptions.IncompleteReadError):
                return response["Body"].read(), response["ETag"]
    raise StorageError(
        f"The download of {uri} was interrupted {MAX_DOWNLOAD_ATTEMPTS} times. Repeat the command to resume."
    )


def upload_file(path: Path, uri: str) -> None:
    with open_client(uri) as (client, bucket, key), path.open("rb") as file:
        client.upload_fileobj(file, bucket, key)


def put_object_conditionally(uri: str, expected_etag: str | None, content: bytes) -> bool:
    """Write `content` only if the object's ETag is `expected_etag` (None for a missing one). Return whether it was."""
    condition = {"IfMatch": expected_etag} if expected_etag else {"IfNoneMatch": "*"}
    with open_client(uri) as (client, bucket, key):
        try:
            client.put_object(Bucket=bucket, Key=key, Body=content, **condition)
        except client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] in _WRITE_CONFLICT_CODES:
                return False
            raise
    return True


def delete_objects(uris: list[str]) -> None:
    """Delete objects of one bucket. Missing objects are ignored."""
    with open_client(uris[0]) as (client, bucket, _):
        keys = (uri.removeprefix(f"s3://{bucket}/") for uri in uris)
        for batch in batched(keys, MAX_KEYS_PER_DELETE):
            try:
                response = client.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": key} for key in batch]})
            except client.exceptions.ClientError as error:
                if error.response["Error"]["Code"] != "NotImplemented":
                    raise
                # Google Cloud Storage implements DeleteObject but not DeleteObjects.
                with ThreadPoolExecutor(MAX_CONNECTIONS) as executor:
                    list(executor.map(_delete_object, (f"s3://{bucket}/{key}" for key in batch)))
            else:
                for failure in response.get("Errors", []):
                    raise AccessDeniedError(f"S3 refused to delete s3://{bucket}/{failure['Key']} ({failure['Code']}).")


def _delete_object(uri: str) -> None:
    with suppress(FileNotFoundError), open_client(uri) as (client, bucket, key):
        client.delete_object(Bucket=bucket, Key=key)


def _replace_checksum_with_md5(request: Any, **_: Any) -> None:
    """DeleteObjects requires a checksum. boto3 sends CRC32, but older MinIO releases accept only Content-MD5."""
    del request.headers["x-amz-checksum-crc32"]
    del request.headers["x-amz-sdk-checksum-algorithm"]
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


@lru_cache(maxsize=1)
def _get_client(environment: tuple[tuple[str, str], ...]) -> Any:
    """Return a cached client. `environment`, the AWS_* variables, is the cache key: a notebook may change them."""
    import boto3
    from botocore import exceptions
    from botocore.config import Config

    config = Config(
        connect_timeout=5,
        read_timeout=30,
        max_pool_connections=MAX_CONNECTIONS,
        retries={"mode": "standard", "total_max_attempts": 5},
        # Google Cloud Storage rejects the checksum headers of boto3's default, "when_supported".
        request_checksum_calculation=os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required"),
        response_checksum_validation=os.environ.get("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_required"),
    )
    try:
        client = boto3.Session().client("s3", config=config)
    except ValueError as error:
        raise InputError(f"{error}. Write AWS_ENDPOINT_URL with its scheme, like http://127.0.0.1:8333") from None
    endpoint_responded = Event()

    def get_retry_delay(attempts: int, response: Any, caught_exception: Exception | None, **_: Any) -> float | None:
        """Return the seconds until a retry during an outage, or None to defer to botocore's retry policy."""
        if response:
            http_response, _parsed_response = response
            if http_response.status_code < 500:
                endpoint_responded.set()
                return None
        elif not isinstance(caught_exception, exceptions.ConnectionError | exceptions.HTTPClientError):
            return None
        # An endpoint that has never responded is more likely misspelt than down.
        is_valid_endpoint = endpoint_responded.is_set() or _outage_retries_enabled.is_set()
        return OUTAGE_RETRY_DELAY_SECONDS if is_valid_endpoint and attempts < MAX_OUTAGE_ATTEMPTS else None

    client.meta.events.register_first("needs-retry.s3", get_retry_delay)
    client.meta.events.register("before-sign.s3.DeleteObjects", _replace_checksum_with_md5)
    return client


@contextmanager
def open_client(uri: str) -> Iterator[tuple[Any, str, str]]:
    """Yield the client, bucket and key of `uri`, and translate botocore's exceptions into errors that name the fix."""
    from botocore import exceptions

    bucket, _, key = uri.removeprefix("s3://").partition("/")
    aws_variables = tuple((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
    try:
        with _client_lock:
            client = _get_client(aws_variables)
        yield client, bucket, key
    except (
        exceptions.NoCredentialsError,
        exceptions.PartialCredentialsError,
        exceptions.ProfileNotFound,
        exceptions.CredentialRetrievalError,
        exceptions.TokenRetrievalError,
        exceptions.SSOError,
    ) as error:
        raise InputError(f"No usable credentials for {uri}: {error}. {_CREDENTIALS_HINT}") from None
    except exceptions.ParamValidationError:
        raise InputError(f"{uri} does not name a valid bucket. Write it as s3://BUCKET/PREFIX.") from None
    except (exceptions.ConnectionError, exceptions.ReadTimeoutError) as error:
        raise EndpointUnreachableError(
            f"Cannot reach S3 for {uri}: {error}. Check AWS_ENDPOINT_URL and the network."
        ) from None
    except exceptions.ClientError as error:
        error_code = error.response["Error"]["Code"]
        if error_code in ("NoSuchBucket", "InvalidBucketName"):
            raise InputError(
                f"The bucket {bucket!r} of {uri} does not exist. Create it, or check its name and AWS_ENDPOINT_URL."
            ) from None
        if error_code in _ACCESS_DENIED_CODES:
            error_type = AccessDeniedError if error_code == "AccessDenied" else InputError
            raise error_type(f"S3 refused the credentials for {uri} ({error_code}). {_CREDENTIALS_HINT}") from None
        if error_code == "InvalidObjectState":
            raise AccessDeniedError(f"{uri} is archived. Restore it first.") from None
        if error_code in ("AuthorizationHeaderMalformed", "PermanentRedirect"):
            raise InputError(f"S3 refused the request for {uri}: {error}. Check AWS_DEFAULT_REGION.") from None
        if error_code in ("NoSuchKey", "404"):
            raise FileNotFoundError(uri) from None
        raise StorageError(f"{uri}: {error}") from error
    except exceptions.BotoCoreError as error:
        raise StorageError(f"{uri}: {error}") from error
