"""A real S3 server, and a bucket in it as its owner sees it."""

import contextlib
import os
import secrets
import socket
import subprocess
import time
import urllib.request

import botocore.config
import botocore.session

KEYS = {"aws_access_key_id": "towline-test", "aws_secret_access_key": "towline-test-secret"}


@contextlib.contextmanager
def running_minio(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": KEYS["aws_access_key_id"],
        "MINIO_ROOT_PASSWORD": KEYS["aws_secret_access_key"],
        **dict.fromkeys(["MINIO_BROWSER", "MINIO_UPDATE", "MINIO_CALLHOME_ENABLE"], "off"),
    }
    argv = ["minio", "server", "--quiet", folder / "data", "--address", address]
    with subprocess.Popen(argv, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 30
            while not _is_ready(f"http://{address}/minio/health/cluster"):
                assert time.monotonic() < deadline and server.poll() is None, "MinIO did not start"
                time.sleep(0.05)
            yield f"http://{address}"
        finally:
            server.kill()


def _is_ready(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=1):
            return True
    except OSError:
        return False


class Bucket:
    def __init__(self, url):
        self.url, self.name = url, f"test-{secrets.token_hex(6)}"
        self.settings = {
            "filesystem_disk": "s3",
            "s3_bucket": self.name,
            "s3_endpoint_url": url,
            "aws_region": "us-east-1",
            **KEYS,
        }
        config = botocore.config.Config(proxies={}, signature_version="s3v4")
        self._s3 = botocore.session.get_session().create_client(
            "s3", endpoint_url=url, region_name="us-east-1", config=config, **KEYS
        )
        self._s3.create_bucket(Bucket=self.name)
        self._earlier = self._uploads()  # MinIO lists those of other buckets too.

    def put(self, key, content):
        self._s3.put_object(Bucket=self.name, Key=key, Body=content)

    def get(self, key):
        return self._s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self._s3.delete_object(Bucket=self.name, Key=key)

    def stored(self):
        return {
            one["Key"] for one in self._s3.list_objects_v2(Bucket=self.name).get("Contents", ())
        }

    def unfinished(self):
        return len(self._uploads() - self._earlier)

    def _uploads(self):
        listed = self._s3.list_multipart_uploads(Bucket=self.name)
        return {one["UploadId"] for one in listed.get("Uploads", ())}

    def signed(self, operation, key):
        return self._s3.generate_presigned_url(operation, {"Bucket": self.name, "Key": key})
