import os
import tempfile

# Airflow writes its configuration into its home when it is imported.
_home = tempfile.TemporaryDirectory()
os.environ["AIRFLOW_HOME"] = _home.name
os.environ.pop("CLIPSIEVE_DEPLOYMENT", None)
