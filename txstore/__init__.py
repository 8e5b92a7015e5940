"""Kafka's transactions for PySpark and Python, on S3 or a folder."""
