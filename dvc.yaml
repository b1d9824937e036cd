# The stage graph. pipelines.yaml lists the datasets (`added`) and the models (`pipelines`) that it runs for.
# Each stage reads its settings from the file that `settings` resolves from params.yaml.
# `deps` lists a stage's input data, and then the code that can change its output.
vars:
  - pipelines.yaml

stages:
  links: # Updates the links to the code and the photos. A stage without deps always runs.
    cmd: faceage stage links

  settings:
    foreach: ${added}
    do:
      cmd: faceage stage settings ${item}
      params: [params.yaml: null]
      deps: [recipes, components/settings]
      outs: ["data/${item}/settings.yaml"]

  networks: # Fails now, and not hours later, if a pretrained network is missing.
    foreach: ${pipelines}
    do:
      cmd: faceage stage networks ${item.dataset} ${item.model}
      deps: ["data/${item.dataset}/settings.yaml", "data/raw/${item.dataset}"]

  ingest:
    foreach: ${added}
    do:
      cmd: faceage stage ingest ${item}
      params: ["data/${item}/settings.yaml": [ingest]]
      deps: ["data/raw/${item}",
        components/data/ingest, components/data/schema.py, components/imaging,
        components/age_groups.py, components/errors.py]
      outs: ["data/${item}/ingest"]

  align: # The hashes in the output of `ingest` stand for the raw photos.
    foreach: ${crop_remotes}
    do:
      cmd: faceage stage align ${key}
      params: ["data/${key}/settings.yaml": [align]]
      deps: ["data/${key}/ingest",
        components/data/align, components/data/ingest/file_walker.py, components/data/crop_dataset.py,
        components/data/schema.py, components/data/determinism.py, components/vision, components/imaging,
        components/age_groups.py]
      outs: ["data/${key}/align": {remote: "${item}"}]

  measure:
    foreach: ${added}
    do:
      cmd: faceage stage measure ${item}
      params: ["data/${item}/settings.yaml": [measure, identity]]
      deps: ["data/${item}/ingest", "data/${item}/align",
        components/data/measure, components/data/crop_dataset.py, components/data/schema.py, components/data/determinism.py,
        components/vision, components/imaging, components/runtime, components/age_groups.py]
      outs: ["data/${item}/measure"]

  clean:
    foreach: ${added}
    do:
      cmd: faceage stage clean ${item}
      params: ["data/${item}/settings.yaml": [clean]]
      deps: ["data/${item}/ingest", "data/${item}/align", "data/${item}/measure",
        components/data, components/vision, components/imaging, components/runtime, components/age_groups.py]
      outs: ["data/${item}/clean/faces.parquet", "data/${item}/clean/dropped.csv"]
      metrics: ["data/${item}/clean/counts.json"]

  split:
    foreach: ${added}
    do:
      cmd: faceage stage split ${item}
      params: ["data/${item}/settings.yaml": [split]]
      deps: ["data/${item}/clean/faces.parquet",
        components/data, components/age_groups.py]
      outs: ["data/${item}/split"]

  report:
    foreach: ${added}
    do:
      cmd: faceage stage report ${item}
      params: ["data/${item}/settings.yaml": [bucket]]
      deps: ["data/${item}/align", "data/${item}/clean/faces.parquet", "data/${item}/split",
        components/data, components/imaging, components/age_groups.py, components/templates.py, components/page.html]
      outs: ["data/${item}/report"]

  shard:
    foreach: ${pipelines}
    do:
      cmd: faceage stage shard ${item.dataset} ${item.model}
      params: ["data/${item.dataset}/settings.yaml": ["bucket.${item.model}", heads]]
      deps: ["data/${item.dataset}/align", "data/${item.dataset}/split",
        components/data, components/imaging, components/age_groups.py]
      outs: ["data/${item.dataset}/${item.model}/shard": {remote: "${item.crop_remote}"}]

  judge:
    foreach: ${added}
    do:
      cmd: faceage stage judge ${item}
      params: ["data/${item}/settings.yaml": [judge]]
      deps: ["data/${item}/align", "data/${item}/split",
        components/training, components/data/shard, components/data/bucket.py, components/data/crop_dataset.py,
        components/data/schema.py, components/vision, components/models, components/imaging, components/runtime,
        components/age_groups.py]
      outs: ["data/${item}/judge"]

  train: # The age estimator validates the run and selects the snapshot. It is in no loss.
    foreach: ${pipelines}
    do:
      cmd: faceage stage train ${item.dataset} ${item.model}
      params: ["data/${item.dataset}/settings.yaml": ["${item.model}"]]
      deps: ["data/${item.dataset}/${item.model}/shard", "data/${item.dataset}/judge",
        components/training, components/generation/trained_generator.py, components/generation/head_generator.py,
        components/generation/hair_model.py, components/generation/hair_color.py, components/generation/hair_matte.py,
        components/generation/facial_hair.py, components/generation/face_atlas.py, components/generation/wrinkle_model.py,
        components/generation/texture_model.py, components/generation/face_geometry.py, components/generation/face_contrast.py,
        components/generation/face_structure.py, components/generation/eyeglasses.py, components/data/shard,
        components/data/bucket.py, components/data/crop_dataset.py, components/data/schema.py, components/vision,
        components/models, components/imaging, components/runtime, components/settings/models.py, components/age_groups.py]
      outs: ["data/${item.dataset}/${item.model}/train"]

  evaluate:
    foreach: ${pipelines}
    do:
      cmd: faceage stage evaluate ${item.dataset} ${item.model}
      params: ["data/${item.dataset}/settings.yaml": [evaluate, identity]]
      deps: ["data/${item.dataset}/${item.model}/shard", "data/${item.dataset}/${item.model}/train",
        "data/${item.dataset}/judge",
        components/evaluation, components/generation, components/data, components/vision, components/models,
        components/imaging, components/runtime, components/age_groups.py, components/templates.py, components/page.html]
      outs:
        - data/${item.dataset}/${item.model}/evaluate/report.html
        - data/${item.dataset}/${item.model}/evaluate/results.csv
        - data/${item.dataset}/${item.model}/evaluate/verdict.json
        - data/${item.dataset}/${item.model}/evaluate/metrics.json
        - data/${item.dataset}/${item.model}/evaluate/tables
      metrics:
        - data/${item.dataset}/${item.model}/evaluate/summary.json
      plots:
        - data/${item.dataset}/${item.model}/evaluate/grids
        - data/${item.dataset}/${item.model}/evaluate/ages.csv: {template: scatter, x: real_age, y: judged_age}
        - data/${item.dataset}/${item.model}/evaluate/training.csv: {x: step, y: validation_age_error}

  register:
    foreach: ${pipelines}
    do:
      cmd: faceage stage register ${item.dataset} ${item.model}
      always_changed: true # It writes to MLflow, which DVC cannot inspect. It is idempotent.
      deps: ["data/${item.dataset}/${item.model}/train", "data/${item.dataset}/${item.model}/evaluate",
        "data/${item.dataset}/${item.model}/shard", "data/${item.dataset}/align", "data/${item.dataset}/split",
        "data/${item.dataset}/judge", "data/${item.dataset}/report"]
