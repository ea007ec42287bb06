"""clipsieve's Airflow DAGs. The file that CLIPSIEVE_DEPLOYMENT names says where their tasks run."""

# Airflow's DAG processor imports the providers that it finds named here once, and not anew for every parse.
import airflow.providers.cncf.kubernetes.operators.pod
import airflow.providers.standard.operators.hitl  # noqa: F401

from clipsieve.orchestration.airflow.dags import build_dags

globals().update({dag.dag_id: dag for dag in build_dags()})
