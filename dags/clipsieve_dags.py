"""clipsieve's Airflow DAGs. The file named by CLIPSIEVE_DEPLOYMENT says where their tasks run."""

from clipsieve.orchestration.airflow.dags import adapt_dag, curate_dag, promote_dag
from clipsieve.orchestration.deployment import load_deployment

deployment = load_deployment()

curate = curate_dag(deployment)
adapt = adapt_dag(deployment)
promote = promote_dag(deployment)
