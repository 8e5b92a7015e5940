"""Back ends, the numbered log, floors, Delta commits and Parquet files."""
