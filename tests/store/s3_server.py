"""A real S3 server on loopback."""

from contextlib import ExitStack

import httpx

from tests.programs import free_port, program, running, wait_until

BUCKET = "models"


class S3Server:
    def __init__(self, folder):
        self._folder, self._port, self._stack = folder, free_port(), ExitStack()
        (folder / "data" / BUCKET).mkdir(parents=True)
        # With keys and an endpoint both given, a client looks for credentials nowhere else.
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self._port}",
            "AWS_ACCESS_KEY_ID": "test-user",
            "AWS_SECRET_ACCESS_KEY": "test-password",
            "AWS_REGION": "us-east-1",
        }

    def start(self):
        command = [program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{self._port}"]
        command += ["--certs-dir", self._folder / "certs", self._folder / "data"]
        env = {
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_CI_CD": "on",  # or it sets aside a gigabyte of buffers
        }
        self.process = self._stack.enter_context(running(command, self._port, self._folder / "log", env))
        health = f"{self.env['AWS_ENDPOINT_URL']}/minio/health/cluster"
        wait_until(lambda: httpx.get(health, trust_env=False).is_success)

    def stop(self):
        self._stack.close()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
