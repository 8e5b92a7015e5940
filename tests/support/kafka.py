"""A real one-node Kafka broker on loopback."""

import base64
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import LOOPBACK, free_ports, server_process
from tests.support.tools import kafka_jars


@contextmanager
def kafka_broker(settings=None):
    """Yield the bootstrap address of a fresh broker. `settings` override its properties."""
    if (jars := kafka_jars()) is None:
        raise RuntimeError("Kafka is not installed: run `make tools`.")
    address, controller = (f"{LOOPBACK}:{port}" for port in free_ports(2))
    with tempfile.TemporaryDirectory(prefix="txstore-kafka-") as folder:
        properties = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{address},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://{address}",
            "log.dirs": f"{folder}/data",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
            "group.initial.rebalance.delay.ms": 0,
            "auto.create.topics.enable": "false",
        } | (settings or {})
        file, log = Path(folder, "server.properties"), Path(folder, "log")
        file.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        java = ["java", "-Xmx1g", "-cp", f"{jars}/*"]
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        storage_tool = [*java, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}"]
        formatting = subprocess.run(
            [*storage_tool, "--config", file], capture_output=True, text=True, check=False
        )
        if formatting.returncode:
            raise RuntimeError(f"Kafka could not format:\n{formatting.stdout}{formatting.stderr}")
        with server_process(
            [*java, "kafka.Kafka", file], log, lambda: b"Kafka Server started" in log.read_bytes()
        ):
            yield address
