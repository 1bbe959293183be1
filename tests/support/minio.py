import copy
import os
import socket
import subprocess
import urllib.request

from .waiting import wait_until

ACCESS_KEY = "dummy-access"
SECRET_KEY = "dummy-secret"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Minio:
    def __init__(self, program, folder, host="127.0.0.1", prefix=(), region="us-east-1"):
        self.port = free_port()
        self.url = f"http://{host}:{self.port}"
        self.region = region
        self.process = subprocess.Popen(
            [
                *prefix,
                program,
                "server",
                "--quiet",
                "--address",
                f"{host}:{self.port}",
                str(folder),
            ],
            env=os.environ
            | {
                "MINIO_ROOT_USER": ACCESS_KEY,
                "MINIO_ROOT_PASSWORD": SECRET_KEY,
                "MINIO_BROWSER": "off",
                "MINIO_UPDATE": "off",
                "MINIO_SITE_REGION": region,
            },
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        if not prefix:
            wait_until(self._ready)

    def _ready(self):
        try:
            return (
                urllib.request.urlopen(f"{self.url}/minio/health/cluster", timeout=1).status == 200
            )
        except OSError:
            return False

    def with_bucket(self, name):
        import boto3

        view = copy.copy(self)
        view.bucket = name
        view.s3 = boto3.Session().client("s3", endpoint_url=self.url, region_name=self.region)
        view.s3.create_bucket(Bucket=name)
        return view

    def put(self, objects):
        for key, data in objects.items():
            self.s3.put_object(Bucket=self.bucket, Key=key, Body=data)

    def stored(self):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def close(self):
        self.process.kill()
        self.process.wait()
