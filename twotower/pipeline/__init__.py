"""The pipelines that the CLI and Airflow run, and their steps."""
