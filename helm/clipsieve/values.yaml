# The Secret with every password. Required: helm/new-secret.sh makes one, or adds what it lacks.
secret: ""

images:
  component: clipsieve:0.1.0
  airflow: clipsieve-airflow:0.1.0 # serves MLflow too
  postgres: postgres:17
  pullPolicy: IfNotPresent
  pullSecrets: []

# The workdir, the DVC repository and downloaded models. Every task has it at /shared.
shared:
  existingClaim: ""
  storageClass: ""
  size: 200Gi
  accessMode: ReadWriteMany

dvc:
  remote: "" # where subsets are pushed: s3://BUCKET/PATH, or a folder
  endpoint: "" # of an S3 server other than Amazon's

# Goes into the deployment file as it is; docs/airflow.md lists the keys.
pipeline:
  defaults:
    version.name: subset
  fixed: {}
  parts: 4
  train_nodes: 1
  retry_delay_seconds: 30
  pods:
    volumes: {}
    env: {}
    secrets: {}
  light: {}
  gpu: {}
  tasks: {}

airflow:
  enabled: true
  url: http://localhost:8080 # as a browser reaches it
  # Accounts beside `admin`. Users trigger runs. Approvers cannot, and with any named, they alone answer promotions.
  users: []
  approvers: []
  # With `enabled: false`, the account of your own Airflow's workers. It is allowed to run the tasks' pods.
  existingServiceAccount: {name: "", namespace: ""}
  parallelism: 16
  env: {}
  resources:
    requests: {cpu: 250m, memory: 1Gi}
  storageClass: ""
  size: 10Gi # of task logs

mlflow:
  enabled: true
  url: http://localhost:5000 # as a browser reaches it
  # With `enabled: false`, your own server as pods reach it. Its login goes in pipeline.pods.secrets.
  existingUri: ""
  # The tasks may write to these, which the chart creates, but delete nothing in them.
  experiments: [clipsieve]
  models: [clipsieve]
  workers: 2
  resources:
    requests: {cpu: 250m, memory: 1Gi}
  storageClass: ""
  size: 100Gi # of models and reports

postgres:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  storageClass: ""
  size: 10Gi

# For a single node without a pod network. Every server then listens on the node's loopback only.
hostNetwork: false
