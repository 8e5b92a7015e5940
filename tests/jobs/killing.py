"""Jobs as real processes, to be killed with their JVM and its workers."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.spark import spark_environment, spark_settings
from tests.support.tools import ROOT


class Job:
    def __init__(self, name, arguments, folder, *, submit):
        environment = os.environ | spark_environment()
        command = [sys.executable]
        if submit:
            command = [Path(environment["SPARK_HOME"], "bin", "spark-submit"), "--master", "local"]
            settings = spark_settings() | {"spark.local.dir": folder}
            command += [f"--conf={name}={value}" for name, value in settings.items()]
        self._log = folder / f"{name}-{time.monotonic_ns()}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, ROOT / "spark_jobs" / f"{name}.py", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                cwd=folder,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def until(self, condition):
        """Wait for a condition. The job may not end first."""
        while not condition():
            assert self.process.poll() is None, self.output
            time.sleep(0.003)

    def kill(self):
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@contextmanager
def launcher(folder):
    """Yield a function that starts a job. None outlives the block."""
    started = []

    def start(name, *arguments, submit=False):
        started.append(Job(name, arguments, folder, submit=submit))
        return started[-1]

    try:
        yield start
    finally:
        for job in started:
            job.kill()


def store_arguments(location):
    options = dict(location.storage_options or {})
    options |= {f"client_kwargs.{k}": v for k, v in options.pop("client_kwargs", {}).items()}
    return ["--store", location.url, *(f"--storage-option={k}={v}" for k, v in options.items())]
