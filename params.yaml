# The main settings. `clipsieve settings --all` lists the others, and any of them can be added here.

# Where artifacts and the default MLflow database live.
workdir: work
# The one seed.
seed: 0

model:
  # A CLIP or SigLIP, of open_clip or transformers: `hf-hub:REPO`, a folder, or a name with `model.pretrained`.
  name: hf-hub:timm/ViT-B-16-SigLIP

pool:
  # A folder, file, glob or URL, or `benchmark:NAME/val`.
  path: null

target:
  # A folder, file, glob or URL, or `benchmark:NAME/val`.
  path: null

select:
  # The selector: `coverage`, `random`, `k_center`, `herding`, or a score such as `chips`, `clip` or `kl_text`.
  method: coverage
  # The share of the pool's readable pairs to keep. Unset: up to 0.1, of clean pairs in the target's reach alone.
  fraction: null

synthesize:
  # How many prototype pairs to make. 0 skips the stage.
  pairs: 0

train:
  # What learns: `heads_then_blocks` (`auto`, given images), `heads`, `both_heads`, `last_blocks` or `full`.
  scope: auto
  # `reach`, `subset`, `real`, `synthetic`, `pool` or `target`. Unset: `reach` for the text head, else `subset`.
  data: null

evaluate:
  # Your own benchmarks: one, or a folder of them. With neither this nor `benchmarks`, nothing is evaluated.
  path: null
  # Published benchmarks: the suites `medical` and `general`, or names from `clipsieve benchmarks list`.
  benchmarks: []

version:
  # Versions the subset with DVC, under the git tags `NAME@v1`, `NAME@v2` and so on. Unset: no versioning.
  name: null

publish:
  # The registered model in MLflow. The latest run's version is `models:/NAME@candidate`.
  name: clipsieve

tracking:
  # An MLflow server or database. Unset: `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the workdir.
  uri: null
