# `system`: the check needs the project's own environment, with its torch and its dependencies.
- id: cuda-init-guard
  name: cuda-init-guard
  description: Fails if importing the modules named in `args` touches CUDA.
  entry: cuda-init-guard check
  language: system
  pass_filenames: false
  files: (\.py|\.toml|\.lock|requirements.*\.txt)$
  require_serial: true
