# The chart on the test cluster: two cores, two GPUs that exist only for the scheduler, and no pod network.
secret: passwords
hostNetwork: true
images:
  component: localhost/clipsieve-component:local
  airflow: localhost/clipsieve-airflow:local
  postgres: localhost/clipsieve-postgres:local
  pullPolicy: Never
dvc:
  remote: /shared/dvc-remote
pipeline:
  parts: 2
  train_nodes: 2
  retry_delay_seconds: 1
  pods:
    env:
      CLIPSIEVE_GPUS: "0" # no device reaches a pod
      OMP_NUM_THREADS: "1"
      AWS_EC2_METADATA_DISABLED: "true"
      HF_HUB_OFFLINE: "1"
      GLOO_SOCKET_IFNAME: lo
  light: {cpu: 50m, memory: 2Gi}
  gpu: {cpu: 50m, memory: 3Gi}
airflow:
  users: [ana]
  approvers: [cy]
  parallelism: 4
  env: {KUBERNETES_SERVICE_HOST: 127.0.0.1, KUBERNETES_SERVICE_PORT: "6443"} # there is no kube-proxy
  resources: {requests: {cpu: 100m, memory: 256Mi}}
mlflow:
  workers: 1
