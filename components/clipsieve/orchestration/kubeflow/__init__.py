"""The Kubeflow pipelines. Compiling them needs kfp, and `step`, which runs in their pods, does not."""
