"""clipsieve's Airflow DAGs. The file that CLIPSIEVE_DEPLOYMENT names says where their tasks run."""

from clipsieve.orchestration.airflow.dags import build_dags

curate, adapt, promote = build_dags()
