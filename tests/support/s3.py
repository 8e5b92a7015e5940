"""moto and MinIO on loopback. Only MinIO is fit for writers that race."""

import http.client
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import LOOPBACK, free_ports, listening, server_process
from tests.support.tools import minio_binary

BUCKET = "txstore"
KEY = "dummy-access-key"
SECRET = "dummy-secret-key"
REGION = "us-east-1"


class Location(NamedTuple):
    """Where a store may be made: `Store(url, create=True, storage_options=storage_options)`."""

    url: str
    storage_options: dict | None


def isolate_from_aws():
    """Leave this process and its children no credentials but those passed explicitly."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


def storage_options(endpoint):
    return {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": endpoint,
        "client_kwargs": {"region_name": REGION},
    }


@dataclass(frozen=True)
class S3Server:
    endpoint: str
    process: subprocess.Popen

    @property
    def storage_options(self):
        return storage_options(self.endpoint)

    def location(self, via=None):
        """Return a fresh prefix, reached directly or `via` a proxy."""
        return Location(
            f"s3://{BUCKET}/{uuid.uuid4().hex}", storage_options((via or self).endpoint)
        )

    def client(self):
        """Return a boto client, to look at or damage the bucket without txstore."""
        import botocore.session

        return botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=REGION,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )


@contextmanager
def moto_server():
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "moto.server", "--host", LOOPBACK, "--port", port]
    with _s3_server(command, port, lambda: listening(port), {}) as server:
        yield server


@contextmanager
def minio_server():
    if (binary := minio_binary()) is None:
        raise RuntimeError("MinIO is not installed: run `make tools`.")
    (port,) = free_ports(1)
    command = [binary, "server", "--quiet", "--certs-dir", "certs"]
    command += ["--address", f"{LOOPBACK}:{port}", "data"]
    environment = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        # Its default follows the free memory, and can be low enough to turn racing writers away.
        "MINIO_API_REQUESTS_MAX": "1024",
    }
    with _s3_server(command, port, lambda: _minio_is_ready(port), environment) as server:
        yield server


def _minio_is_ready(port):
    try:
        with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


@contextmanager
def _s3_server(command, port, ready, environment):
    isolate_from_aws()
    with (
        tempfile.TemporaryDirectory(prefix="txstore-s3-") as folder,
        server_process(
            command, Path(folder, "log"), ready, cwd=folder, env=os.environ | environment
        ) as process,
    ):
        server = S3Server(f"http://{LOOPBACK}:{port}", process)
        with closing(server.client()) as client:
            client.create_bucket(Bucket=BUCKET)
        yield server
