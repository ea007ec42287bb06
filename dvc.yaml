# Rendered from clipsieve's graph of stages by `clipsieve dvc render`. Settings belong in params.yaml.
stages:
  plan:
    desc: Work out which stages the settings and the inputs affect
    cmd: clipsieve dvc plan
    params:
      - params.yaml:
    outs:
      - results/plan/embed: {cache: false, persist: true}
      - results/plan/hygiene: {cache: false, persist: true}
      - results/plan/sketch: {cache: false, persist: true}
      - results/plan/score: {cache: false, persist: true}
      - results/plan/select: {cache: false, persist: true}
      - results/plan/synthesize: {cache: false, persist: true}
      - results/plan/train: {cache: false, persist: true}
      - results/plan/evaluate: {cache: false, persist: true}
      - results/plan/version: {cache: false, persist: true}
      - results/plan/publish: {cache: false, persist: true}
      - results/plan/report: {cache: false, persist: true}
    always_changed: true
  embed:
    desc: Pass the pool and the target through the backbone, once
    cmd: clipsieve dvc embed
    deps:
      - results/plan/embed
    metrics:
      - results/embed.json: {cache: false, persist: true}
  hygiene:
    desc: Find duplicates, unfit captions and copies of test images
    cmd: clipsieve dvc hygiene
    deps:
      - results/plan/hygiene
      - results/embed.json
    metrics:
      - results/hygiene.json: {cache: false, persist: true}
  sketch:
    desc: Solve for the direction that helps the target
    cmd: clipsieve dvc sketch
    deps:
      - results/plan/sketch
      - results/embed.json
      - results/hygiene.json
    metrics:
      - results/sketch.json: {cache: false, persist: true}
  score:
    desc: Score every pair
    cmd: clipsieve dvc score
    deps:
      - results/plan/score
      - results/embed.json
      - results/hygiene.json
      - results/sketch.json
    metrics:
      - results/score.json: {cache: false, persist: true}
  select:
    desc: Choose the subset
    cmd: clipsieve dvc select
    deps:
      - results/plan/select
      - results/embed.json
      - results/hygiene.json
      - results/score.json
    metrics:
      - results/select.json: {cache: false, persist: true}
  synthesize:
    desc: Distil prototype pairs
    cmd: clipsieve dvc synthesize
    deps:
      - results/plan/synthesize
      - results/embed.json
      - results/hygiene.json
      - results/select.json
    metrics:
      - results/synthesize.json: {cache: false, persist: true}
  train:
    desc: Continue pre-training
    cmd: clipsieve dvc train
    deps:
      - results/plan/train
      - results/embed.json
      - results/hygiene.json
      - results/select.json
      - results/synthesize.json
    metrics:
      - results/train.json: {cache: false, persist: true}
    outs:
      - results/train_curves.csv: {cache: false, persist: true}
      - results/train_tradeoff.csv: {cache: false, persist: true}
  evaluate:
    desc: Compare the base and the adapted model
    cmd: clipsieve dvc evaluate
    deps:
      - results/plan/evaluate
      - results/train.json
    metrics:
      - results/evaluate.json: {cache: false, persist: true}
  version:
    desc: Version the subset with DVC
    cmd: clipsieve dvc version
    deps:
      - results/plan/version
      - results/embed.json
      - results/select.json
      - results/synthesize.json
    metrics:
      - results/version.json: {cache: false, persist: true}
  publish:
    desc: Register the model in MLflow
    cmd: clipsieve dvc publish
    deps:
      - results/plan/publish
      - results/select.json
      - results/train.json
      - results/evaluate.json
      - results/version.json
    metrics:
      - results/publish.json: {cache: false, persist: true}
  report:
    desc: Show the run
    cmd: clipsieve dvc report
    deps:
      - results/plan/report
      - results/embed.json
      - results/hygiene.json
      - results/score.json
      - results/select.json
      - results/synthesize.json
      - results/train.json
      - results/evaluate.json
      - results/version.json
      - results/publish.json
    metrics:
      - results/report.json: {cache: false, persist: true}
plots:
  - results/train_curves.csv:
      x: step
      y: loss
  - results/train_tradeoff.csv:
      x: mix
      y: domain
