"""s3fs turns a user's options into a connection, and this client sends each request on it once.

The requests go straight to the aiobotocore client that s3fs sets up, because s3fs's own calls
pause and retry by rules that know nothing of `storage_timeout`.
"""

import io
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import s3fs
from botocore import exceptions, handlers
from fsspec.asyn import sync

from txstore.errors import InvalidStateError, StorageError
from txstore.storage.backends.connections import (
    CONNECT_TIMEOUT_SECONDS,
    LARGE_BODY_BYTES,
    READ_TIMEOUT_SECONDS,
    upload_timeout,
)
from txstore.storage.backends.s3_errors import check_whole, refused, unanswered
from txstore.storage.backends.transfers import content_md5

_CONFIG = {
    "connect_timeout": CONNECT_TIMEOUT_SECONDS,
    "read_timeout": READ_TIMEOUT_SECONDS,
    "retries": {"total_max_attempts": 1},
    "max_pool_connections": 64,
    "parameter_validation": False,
    # botocore builds its own twice for each request, which is a tenth of the request's CPU.
    "user_agent": "txstore",
    # Many servers refuse botocore's own checksums, so uploads carry a Content-MD5 instead.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}


class Address(NamedTuple):
    """Where requests go, once the options, the variables and the profile have had their say."""

    endpoint: str
    region: str
    is_virtual_hosted: bool


class S3Client:
    """A pool of connections. It belongs to the process that made it."""

    VARIABLE_PREFIXES: ClassVar[tuple[str, ...]] = ("AWS_",)
    SETTINGS_FILES: ClassVar[Mapping[str, str]] = {
        "AWS_CONFIG_FILE": "~/.aws/config",
        "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    }

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {**options, "skip_instance_cache": True, "use_listings_cache": False}
        settings = {
            **self._options,
            "config_kwargs": {**_CONFIG, **(options.get("config_kwargs") or {})},
            "asynchronous": False,
            # botocore follows a bucket to its region by itself.
            "cache_regions": False,
        }
        try:
            filesystem = s3fs.S3FileSystem(**settings)
            self._meta = filesystem.connect().meta
        except (TypeError, ValueError, KeyError) as error:
            raise InvalidStateError(
                f"s3fs refused the storage_options: {error}. The usual ones are key, secret, "
                "token, endpoint_url and client_kwargs."
            ) from error
        except (exceptions.BotoCoreError, exceptions.ClientError) as error:
            raise StorageError(
                f"Could not set up S3: {error}. Check storage_options and the AWS settings."
            ) from error
        self.lacks_credentials = False
        """Whether a request has shown that the search for credentials found none."""
        self._loop = filesystem.loop
        self._common_parameters = dict(options.get("s3_additional_kwargs") or {})
        if options.get("requester_pays"):
            self._common_parameters["RequestPayer"] = "requester"
        # s3fs closes a file system's connections on the event loop of whichever thread drops it.
        # That must be their own loop and not, say, a notebook's, so their loop empties this dict.
        self._filesystems = {"requests": filesystem}
        weakref.finalize(self, self._loop.call_soon_threadsafe, self._filesystems.clear)
        events = self._meta.events
        # Two of botocore's handlers slow every put. `Expect: 100-continue` adds a round trip, and
        # a body that is wrapped as a file is read in another thread.
        events.unregister("before-call.s3", handlers.add_expect_header)
        events.unregister(
            "before-parameter-build.s3.PutObject", handlers.convert_body_to_file_like_object
        )
        events.register("before-call.s3.DeleteObjects", _add_content_md5)
        events.register("before-parse.s3.GetObject", _drop_date)

    def address(self) -> Address:
        """Return the endpoint and the region that the options and the AWS settings come to."""
        region = self._meta.region_name
        return Address(
            self._meta.endpoint_url,
            "us-east-1" if region in (None, "aws-global") else region,
            (self._meta.config.s3 or {}).get("addressing_style") == "virtual",
        )

    def credential_source(self) -> str | None:
        """Return botocore's name for where its search found credentials, such as "env"."""
        credentials = self._await_credentials(self._filesystems["requests"].session.get_credentials)
        return None if credentials is None else str(credentials.method)

    def found_credentials(self) -> tuple[str, str, str | None]:
        """Return the key, secret and token that the search found, renewed if they are due."""
        credentials = self._await_credentials(self._filesystems["requests"].session.get_credentials)
        frozen = self._await_credentials(credentials.get_frozen_credentials)
        return frozen.access_key, frozen.secret_key, frozen.token

    def plain_filesystem(self) -> Any:
        """Return a file system with s3fs's usual retries, for reading users' own files."""
        if "plain" not in self._filesystems:
            self._filesystems["plain"] = s3fs.S3FileSystem(**self._options)
        return self._filesystems["plain"]

    def request(
        self, operation: str, url: str, parameters: dict[str, Any], expected: str = ""
    ) -> dict[str, Any] | None:
        """Send one request and read its whole reply. The `expected` error code gives None."""
        try:
            reply: dict[str, Any] = sync(self._loop, self._send, operation, parameters)
        except exceptions.ClientError as error:
            if error.response["Error"].get("Code") == expected != "":
                return None
            raise refused(operation, url, error.response) from error
        except Exception as error:
            self.lacks_credentials |= isinstance(error, exceptions.NoCredentialsError)
            raise unanswered(operation, url, error) from error
        check_whole(operation, url, reply)
        return reply

    async def _send(self, operation: str, parameters: dict[str, Any]) -> Any:
        if self._common_parameters:
            parameters = self._common_parameters_for(operation) | parameters
        size = len(parameters.get("Body", b""))
        if size > LARGE_BODY_BYTES:
            parameters = {**parameters, "Body": io.BytesIO(parameters["Body"])}
        client = await self._filesystems["requests"].set_session()
        async with upload_timeout(size):
            reply = await getattr(client, operation)(**parameters)
        if (body := reply.get("Body")) is not None:
            try:
                reply["Body"] = await body.read()
            finally:
                body.close()
        return reply

    def _common_parameters_for(self, operation: str) -> dict[str, Any]:
        """Return those of the user's parameters for every request that this operation takes."""
        model = self._meta.service_model.operation_model(
            self._meta.method_to_api_mapping[operation]
        )
        accepted = model.input_shape.members
        return {name: value for name, value in self._common_parameters.items() if name in accepted}

    def _await_credentials(self, fetch: Any) -> Any:
        try:
            return sync(self._loop, fetch)
        except exceptions.ClientError as error:
            raise refused(error.operation_name, "the role's credentials", error.response) from error
        except (exceptions.BotoCoreError, OSError) as error:
            raise StorageError(
                f"Could not get credentials for S3: {error}. Check the AWS settings."
            ) from error


def _drop_date(response_dict: dict[str, Any], **_: Any) -> None:
    """Spare botocore from parsing a date that nobody reads, which is a tenth of a GET's CPU."""
    response_dict["headers"].pop("last-modified", None)


def _add_content_md5(params: dict[str, Any], **_: Any) -> None:
    """Give a serialised request the checksum that servers older than botocore insist on."""
    params["headers"]["Content-MD5"] = content_md5(params["body"])
