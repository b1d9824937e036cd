# What dvc.yaml runs for. `faceage add` and every run add to it; delete an entry to stop running it.
# `dvc push` skips the crops of `private` datasets. faceage derives the crop remotes from that list.
added: []
crop_remotes: {}
pipelines: {}
private: []
