# A declared contract, for CI: the exit status is 1 on any breach, error or warning.
#   dataprof check --config configs/contract.yaml
model:
  class_path: lightning_dataprof.demo.Classifier
  init_args:
    classes: 3
data:
  class_path: lightning_dataprof.demo.ShapesData
seed_everything: 0
trainer:
  max_epochs: 1
  callbacks:
    - class_path: lightning_dataprof.DataProfiler
      init_args:
        fail_on: warning
        expect:
          0: {shape: B 3 64 64, dtype: float32, range: [-5, 5]}
          1: {shape: B, dtype: int64, classes: 3}
