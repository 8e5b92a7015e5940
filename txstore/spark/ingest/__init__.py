"""The inside of spark_jobs/ingest.py: files become records exactly, or are refused by name."""
