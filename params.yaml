# Where artifacts and the default MLflow database live.
workdir: work
# The one seed.
seed: 0

model:
  # An open_clip model: `hf-hub:REPO`, `local-dir:PATH`, or a name with `model.pretrained`.
  name: hf-hub:timm/ViT-B-16-SigLIP
  # For a plain name: one of open_clip's tags, or a weights file.
  pretrained: null
  # Overrides the model's scale: the multiplier, not its logarithm.
  logit_scale: null

pool:
  # A folder, file, glob or URL, or `benchmark:NAME/val`.
  path: null
  # A prefix P: read `P_img` and `P_txt` from the `.npz` beside each Parquet file, in place of images.
  embeddings: null
  # The folder, archive or glob that holds a table's images. Unset: beside the table.
  images: null
  # Which part to read, of data that names its splits. Unset: train for a pool; val, or else train, for a target.
  split: null
  # The column, or the extension in a shard, that holds the image. Unset: one of the usual names.
  image_column: null
  # The column, JSON field or extension that holds the caption. Unset: one of the usual names.
  caption_column: null
  # The column or JSON field that holds the uid. Unset: `uid`; a pair without one gets a hash of its content.
  uid_column: null
  # The column or JSON field that holds the class. Unset: one of the usual names.
  label_column: null
  # Captions to make from classes, with `{c}` for the name. If set, they replace any captions in the data.
  templates: []
  # The words for each class: a list for labels 0, 1, ..., or a mapping from labels or folder names.
  class_names: []
  # In nested folders, the level that names the class; 1 is the top.
  class_level: null
  # Of tables and caption files.
  encoding: utf-8-sig

target:
  # A folder, file, glob or URL, or `benchmark:NAME/val`.
  path: null
  # A prefix P: read `P_img` and `P_txt` from the `.npz` beside each Parquet file, in place of images.
  embeddings: null
  # The folder, archive or glob that holds a table's images. Unset: beside the table.
  images: null
  # Which part to read, of data that names its splits. Unset: train for a pool; val, or else train, for a target.
  split: null
  # The column, or the extension in a shard, that holds the image. Unset: one of the usual names.
  image_column: null
  # The column, JSON field or extension that holds the caption. Unset: one of the usual names.
  caption_column: null
  # The column or JSON field that holds the uid. Unset: `uid`; a pair without one gets a hash of its content.
  uid_column: null
  # The column or JSON field that holds the class. Unset: one of the usual names.
  label_column: null
  # Captions to make from classes, with `{c}` for the name. If set, they replace any captions in the data.
  templates: []
  # The words for each class: a list for labels 0, 1, ..., or a mapping from labels or folder names.
  class_names: []
  # In nested folders, the level that names the class; 1 is the top.
  class_level: null
  # Of tables and caption files.
  encoding: utf-8-sig

embed:
  # `auto` is bf16 where the hardware has it, else fp32. Evaluation uses it too.
  precision: auto
  # Images per forward pass. Unset: 256 on a GPU, 8 on a CPU.
  batch_size: null
  # The run stops if a larger share of the pool or the target is unreadable. Up to ten pairs always pass.
  max_unreadable: 0.05

hygiene:
  # Drop pool pairs whose image and caption both repeat another pair's.
  duplicates: true
  # Drop pool pairs whose caption fits the image no better than a random one.
  captions: true
  # Drop pool and target pairs whose image copies a test image of a benchmark under `evaluate`.
  test_copies: true
  # The share of the target that no stage sees, for judging subsets on. `clipsieve compare` sets it.
  target_holdout: 0.0

sketch:
  # `exact` solves by conjugate gradients; `jl` solves in a Johnson-Lindenstrauss sketch, as the paper does.
  solver: exact
  # k, the rows of the `jl` sketch. Memory grows with its square.
  dim: 4096
  # α, the weight of the cross moment between different pairs in the curvature.
  alpha: 0.7
  # λ, as a share of the mean squared gradient norm.
  ridge: 0.0001
  # Pairs per contrastive batch, here and in the score stage.
  batch_size: 256
  # About how many pool pairs estimate the curvature.
  sample: 8192
  # The most conjugate-gradient steps that `exact` takes.
  max_steps: 200
  # The relative residual at which `exact` stops. Unset: 0.01, or 1e-5 where steps cost next to nothing.
  tolerance: null

score:
  # Scores to compute, beside those that the selector needs. Unset: `chips` with `coverage`; `[]` saves its time.
  methods: null
  # β, the weight of the caption in CHIPS's relevance.
  beta: 0.5
  # Random batchings over which the gradient scores are averaged.
  batchings: 1
  # Pool pairs that KL and its relatives compare each pair with; the whole pool if that is smaller.
  kl_candidates: 4096
  # NormSim's p: `inf` is the cosine of the nearest target image.
  normsim_order: inf

select:
  # The selector: `coverage`, `random`, `k_center`, `herding`, or a score such as `chips`, `clip` or `kl_text`.
  method: coverage
  # The share of the pool's readable pairs to keep. Unset: up to 0.1, of clean pairs in the target's reach alone.
  fraction: null
  # A score, such as `clip`, whose best pairs alone reach the selector.
  gate: null
  # The share of the clean pairs that passes the gate. Enough for the subset always pass.
  gate_fraction: 0.5
  # A text that stands for the domain, such as `a photo of food`, for the selectors `prompt` and `iwl`.
  prompt: null
  # `iwl` weights each pair's loss by exp(this × the cosine of its image and the prompt).
  iwl_scale: 10.0

synthesize:
  # How many prototype pairs to make. 0 skips the stage.
  pairs: 0
  # `unclip` generates an image for each prototype; `nearest` takes the real pair nearest it.
  decoder: unclip
  # What is distilled: the pool as hygiene left it, or the selected subset.
  source: pool
  # The share of pairs that is left out first: in each group of like images, those of lowest image-text cosine.
  drop: 0.2
  # The Stable unCLIP pipeline: `hf-hub:REPO` or `local-dir:PATH`. This and all below are for `unclip` alone.
  model: hf-hub:stabilityai/stable-diffusion-2-1-unclip-small
  # How many of a prototype's images the decoder's own encoder averages.
  examples: 32
  # The scale of classifier-free guidance; 1 is none.
  guidance: 5.0
  # Denoising steps.
  steps: 100
  # Noise added to the prototype. More gives images further from it.
  noise_level: 10
  # `default` is the pipeline's own; `dpm` is DPM-Solver++.
  scheduler: default
  # What the images should not show.
  negative_prompt: ''
  # The side, in pixels, to which generated images are resized.
  image_size: 224
  # A generated image that copies a real one is drawn again with another seed, or kept and flagged.
  copies: redraw
  # A generated image is a copy if its 16 × 16 grey thumbnail has this correlation with a real one's.
  copy_correlation: 0.99
  # The run stops if a prototype still gives a copy after this many more tries.
  redraws: 3
  # Images generated at once. Unset: 8 on a GPU, 1 on a CPU.
  batch_size: null

train:
  # What learns: `full`, `last_blocks`, or `heads`, which needs only the stored features.
  scope: full
  # For `last_blocks`: how many blocks of each tower learn, with all that comes after them.
  blocks: 2
  # `subset` with any synthetic pairs; `real`, the subset without them; `synthetic`; the whole `pool`; `target`.
  data: subset
  # Train on the target's pairs too, less the part kept for validation.
  target: true
  model:
    # The model to train, named like `model.name`. Unset: the model that scored the pool.
    name: null
    # For a plain name: one of open_clip's tags, or a weights file.
    pretrained: null
  # If the pool is stored embeddings: a pool of images with the same uids.
  pool_images: null
  # The same for the target.
  target_images: null
  # `chips`: the paper's batch of 32,768, rate of 1e-6 and 5 epochs, wherever they are not set below.
  preset: null
  # `infonce` or `sigmoid`. Either works with any model.
  loss: infonce
  # Pairs with the same caption are not each other's negatives. Unset: true.
  mask_same_caption: null
  # Unset: 5, and for `heads` at least 300 steps.
  epochs: null
  # A fixed number of steps in place of `epochs`, for comparing subsets of different sizes.
  steps: null
  # The contrastive batch, over all processes. Unset: 64 (`heads`: 128), growing with the pairs up to 32,768.
  batch_size: null
  # The peak rate. Unset: 1e-5 for `full`, 1e-4 for `last_blocks`, 3e-4 for `heads`.
  learning_rate: null
  # The share of the steps over which the rate rises. Unset: 0.1 (`heads`: 0).
  warmup: null
  # AdamW's decay of matrices. Unset: 0.
  weight_decay: null
  # Of the backbone's arithmetic; weights stay in fp32. `auto` is bf16 where the hardware has it.
  precision: auto
  # The adapted weights' share in the exported model, beside the base's. Unset: chosen on validation data.
  mix: null
  # The share of the target kept for choosing the mix, up to 512 pairs. None is kept if that is under 16.
  validation: 0.2
  # The points, beyond sampling noise, that the chosen mix may lose on unused pool pairs far from the target.
  max_forgetting: 1.0
  # Pairs in memory at once. It does not change the gradient. Unset: 128, or 32 for `full` on a CPU.
  micro_batch_size: null
  # Recompute each block in the backward pass, for models too large for a useful micro-batch.
  activation_checkpointing: false
  # Use torch.compile. Unset: on a GPU, once a process has half a million pairs to pass, if gcc is there.
  compile: null
  # For `last_blocks`: main memory in each process for the frozen blocks' output, which spares running them again.
  cache_gb: 4.0
  # Processes on this machine. Unset: one for each GPU. Under torchrun, torchrun decides.
  processes: null
  # Time between checkpoints. SIGTERM and Ctrl-C also write one.
  checkpoint_minutes: 10.0

evaluate:
  # Your own benchmarks: one, or a folder of them. With neither this nor `benchmarks`, nothing is evaluated.
  path: null
  # Those under `path` that count in the general mean. Well-known general sets need no listing.
  general: []
  # Those under `path` that count in the domain mean although they have the name of a general set.
  domain: []
  # Published benchmarks: the suites `medical` and `general`, or names from `clipsieve benchmarks list`.
  benchmarks: []
  # Where `clipsieve benchmarks fetch` keeps them. Unset: `benchmarks` in the workdir.
  downloads: null
  # The image size at which the MedMNIST sets are fetched and measured.
  medmnist_side: 224

report:
  # Whether the run ends with an HTML page about it. MLflow gets a copy without pictures or captions.
  enabled: true
  # Whether the page in the workdir shows small copies of your images.
  pictures: true
  # Whether the page waits for training and evaluation. Without them, `--until report` shows the subset at once.
  results: true
  # The most pairs of the pool, and of the subset, that the charts are drawn from.
  sample: 4000
  # The most synthesized pairs on the contact sheet. Each adds about 25 kB.
  prototypes: 60

version:
  # Versions the subset with DVC, under the git tags `NAME@v1`, `NAME@v2` and so on. Unset: no versioning.
  name: null
  # A folder in the git and DVC repository that holds the versions. `clipsieve init` makes one.
  repository: .
  # The name of the DVC remote that gets the data. Unset: DVC's default remote, if there is one.
  remote: null
  # A git remote that gets the tag, with the commits that lead to it. Unset: the tag stays in the repository.
  git_remote: null

publish:
  # The registered model in MLflow. The latest run's version is `models:/NAME@candidate`.
  name: clipsieve

promote:
  # The whole interval of the gain on the domain must lie above this many points.
  min_domain_gain: 0.0
  # The interval of the loss of general accuracy must end within this many points. Null: no limit.
  max_general_loss: 3.0
  # No single benchmark may clearly lose more than this many points. Null: no limit.
  max_benchmark_loss: 3.0
  # The coverage of the intervals.
  confidence: 0.95

tracking:
  # Whether MLflow records runs and registers models.
  enabled: true
  # An MLflow server or database. Unset: `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the workdir.
  uri: null
  # The server's address in a browser, for links, where that differs from `tracking.uri`.
  ui_url: null
  # The experiment that holds the runs.
  experiment: clipsieve
  # Whether your pairs may leave the workdir: the whole report for MLflow, and the prototypes' captions for DVC.
  share_examples: false
