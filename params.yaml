# Settings for every dataset. `datasets`, at the end, changes them for one.
# For a single run: faceage run NAME --set acgan.steps=2000

ingest:
  format: auto # Or one reader's name, such as cacd, utkface or table.
  columns: {} # Label table headings that are not recognized, such as {path: file_name, age: real_age}.
  name: null # The dataset's name and terms of use, for the model card.
  terms: null

align:
  size: 256 # The side of a face crop, and of the models' images, in pixels.
  margin: auto # Added around the face on each side. auto is 0.3, or 0 for tightly cut photos.

identity:
  network: vggface2 # The face embedding for cleaning and evaluation: vggface2, dlib, timm/<name> or none.
  weights: null # A local copy of the vggface2 weights, in place of the download.

measure:
  backbone: resnet18.tv_in1k # The timm network behind the age and cover checks, or none.

clean: # docs/cleaning.md explains each rule.
  min_eye_distance: 14 # In the photo's own pixels.
  max_yaw: 50 # Degrees.
  min_sharpness: 0.55
  max_cover: 0.7
  duplicate_similarity: 0.85
  min_identity_score: 0.35
  max_age_surprise: 2.1
  max_birth_year_gap: 2

split:
  by: person # photo is the ACGAN paper's split, which puts the same people on both sides.
  validation: 0.05
  test: 0.15
  keep_published: true # Keep the split that the label tables give, if any.
  test_source: null # A format, such as cacd. Joined to others, it is kept for the test alone.
  seed: 0

bucket: # Age groups as [youngest, oldest]. 120 leaves the last one open.
  acgan: [[14, 30], [31, 40], [41, 50], [51, 120]]
  cyclegan: [[4, 10], [60, 120]]

heads: # For a model with a group of children, which sees heads without their background.
  matting: null # A portrait-matting ONNX file, such as MODNet's, in GrabCut's place.

judge:
  backbone: resnet18.tv_in1k
  pretrained: true
  size: 96 # Or align.size, if that is less.
  steps: 2000
  coarse_share: 0 # This fraction of the steps runs at 64 px first. 0.7 saves a third of the time, and costs accuracy.
  batch_size: 64
  learning_rate: 1e-3
  seed: 0

acgan: # null is the recipe's own value. docs/models.md lists them, and explains each setting.
  recipe: fast # fast, fast-gpu, paper, or your own as recipes/FILE.py:CLASS.
  steps: null # auto takes the length from epochs.
  epochs: null
  batch_size: null # Over all workers.
  learning_rate: null
  face_size: null # The side of the face generator's images, in pixels.
  hair: null # Whether hair turns gray. It needs crops of whole heads.
  wrinkles: null # Whether older skin gets fine wrinkles. It needs hair.
  generator_width: null
  discriminator_width: null
  blocks: null
  attention: null # channel, se, cbam or none.
  mask: null
  pretrained: null
  adversarial_weight: null
  local_weight: null
  age_weight: null
  identity_weight: null
  likeness_weight: null
  cycle_weight: null
  tone_weight: null
  surroundings_weight: null
  attention_weight: null
  smoothness_weight: null
  keep: best # The snapshot with the least validation age error, or the last.
  start_from: null # A model's directory or URI, whose generator initializes this run.
  seed: 0
  shortcut: null
  discriminator_age: null
  discriminator_every: null

cyclegan: # Its fast recipes also take acgan's other settings, except the last three.
  recipe: fast
  steps: null
  epochs: null
  batch_size: null
  learning_rate: null
  generator_width: null
  discriminator_width: null
  blocks: null
  cycle_weight: null
  identity_weight: null
  pool_size: null
  keep: best
  start_from: null
  seed: 0

evaluate:
  faces_per_group: 500
  curve_faces_per_group: 25 # The inputs of the age curve, from each age group.
  min_age_separation: 0.5 # The fraction of the gap between the youngest and oldest group that the age estimator must see.
  judge: null # The pipeline's own. Or a directory, an MLflow URI, or facepp or rekognition, which upload faces.
  verifier: identity # The network under `identity`. Or facepp, which uploads faces.
  inception: inception_v3.tv_in1k # The timm network behind Inception Score, FID and KID, or none.
  min_shift_share: 0.25 # To be champion: the lower 95 % bound of shift_share,
  min_verified: 0.9 # the fraction of outputs that are still the same person,
  min_verified_across_childhood: 0.05 # the same for a model with a group of children,
  max_kid_ratio: 1.5 # and the outputs' KID as a multiple of the untouched inputs'.

compute: # Changing these reruns nothing.
  device: auto # auto, cpu or cuda.
  workers: null # For training: as many GPUs as speed it up, or else one worker with all the cores.
  precision: auto # bf16 where the hardware has it, or else float32.
  checkpoint_seconds: 120

datasets:
  utkface:
    align: {size: 96}
  adult2child:
    align: {size: 96}
    split: {test_source: cacd}
  # The labels of these four are age ranges that fit no default group.
  adience:
    bucket: {acgan: [[15, 24], [25, 37], [38, 47], [48, 120]], cyclegan: [[4, 12], [60, 120]]}
  cafe: # It needs a table of the children's ages.
    bucket: {acgan: [[2, 4], [5, 8]], cyclegan: [[2, 4], [5, 8]]}
  fairface:
    bucket: {acgan: [[20, 29], [30, 39], [40, 49], [50, 120]], cyclegan: [[3, 9], [60, 120]]}
  ffhq-aging:
    bucket: {acgan: [[15, 29], [30, 39], [40, 49], [50, 120]], cyclegan: [[3, 9], [70, 120]]}
  demo: # Tiny, with two small downloads.
    ingest: {name: faceage demo (drawn faces), terms: MIT}
    align: {size: 64, margin: 0.2}
    split: {validation: 0.15}
    identity: {network: timm/resnet18.tv_in1k}
    evaluate: # That network cannot measure a drawing's identity or realism, so only age decides the champion.
      {inception: resnet18.tv_in1k, faces_per_group: 20, curve_faces_per_group: 4, min_verified: 0, min_verified_across_childhood: 0, max_kid_ratio: 10}
    measure: {backbone: none}
    clean: {duplicate_similarity: 1} # The drawings are all similar.
    judge: {backbone: test_resnet, pretrained: false, steps: 300, batch_size: 32, learning_rate: 4e-3}
    acgan: {steps: 350, generator_width: 12, discriminator_width: 24, smoothness_weight: 2, likeness_weight: 60}
    cyclegan: {steps: 250, generator_width: 12, discriminator_width: 24, smoothness_weight: 2, likeness_weight: 30, age_weight: 5}
