secret: clipsieve-passwords
images:
  pullSecrets: [registry]
dvc:
  remote: s3://subsets/clipsieve
airflow:
  users: [ana, bo]
  approvers: [cy]
pipeline:
  pods:
    volumes: {pools: /pools}
    secrets:
      AWS_ACCESS_KEY_ID: {name: s3, key: id}
      AWS_SECRET_ACCESS_KEY: {name: s3, key: secret}
  gpu:
    node_selector: {accelerator: h100}
  tasks:
    train: {gpus: 8, cpu: "64", memory: 512Gi}
