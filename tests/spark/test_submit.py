"""The jobs as they are really started."""

import os
import subprocess
from pathlib import Path

import pyarrow as pa
import pytest

import txstore
from spark_jobs import ingest, read_committed
from tests.spark.agreement import commit, flushed
from tests.support.s3 import KEY, REGION, SECRET
from tests.support.spark import spark_environment
from tests.support.tools import ROOT, spark_jars


def submit(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "TXSTORE_JARS"}
    environment = inherited | spark_environment() | variables
    launcher = Path(environment["SPARK_HOME"], "bin", "spark-submit")
    return subprocess.run(
        [launcher, *arguments],
        env=environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.spark
def test_ingest_runs_quietly_with_the_local_settings(tmp_path):
    (tmp_path / "a.csv").write_text("id\n1\n2\n")

    done = submit(
        *("--properties-file", "conf/local.properties", "spark_jobs/ingest.py"),
        *("--store", tmp_path / "lake", f"numbers={tmp_path}/a.csv"),
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == [
        'Created topic "numbers": id int64',
        "numbers: 2 records",
        'Committed transaction 1 of "ingest".',
    ]
    assert " INFO " not in done.stderr
    assert txstore.Store(tmp_path / "lake").read_arrow("numbers").to_pydict() == {"id": [1, 2]}


@pytest.mark.spark
@pytest.mark.jars
def test_read_committed_reads_a_bucket_with_a_folder_of_jars(minio):
    url, options = minio.location()
    store = txstore.Store(url, create=True, storage_options=options)
    store.create_topic("words", [("word", pa.string())])
    producer = store.producer("writer")
    commit(producer, "words", [{"word": "kept"}, {"word": "filtered"}])
    flushed(producer, "words", [{"word": "aborted"}]).abort()
    given = {"key": KEY, "secret": SECRET, "endpoint_url": minio.endpoint}
    given["client_kwargs.region_name"] = REGION

    done = submit(
        *("--properties-file", "conf/s3.properties", "--conf", "spark.jars.packages="),
        *("--master", "local[2]", "--conf", "spark.ui.enabled=false"),
        *("spark_jobs/read_committed.py", "--store", url, "words", "--where", "word != 'filtered'"),
        *(f"--storage-option={name}={value}" for name, value in given.items()),
        TXSTORE_JARS=str(spark_jars()),
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "|kept|" in done.stdout
    assert "words: 1 committed records" in done.stdout
    assert SECRET not in done.stdout + done.stderr


@pytest.mark.parametrize("job", [ingest, read_committed])
def test_help_shows_how_to_submit_the_job(job, capsys):
    with pytest.raises(SystemExit, match="0"):
        job.main(["--help"])

    assert "spark-submit spark_jobs/" in capsys.readouterr().out


def test_a_missing_store_is_one_line_and_is_not_created(tmp_path, capsys):
    assert read_committed.main(["--store", str(tmp_path / "typo"), "words"]) == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert "NotFoundError: There is no txstore at" in line
    assert not (tmp_path / "typo").exists()
