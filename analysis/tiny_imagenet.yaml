# The worked example of docs/analysis.md: 48 small runs, about 13 minutes on two CPU cores.
#
#   texbias run analysis/tiny_imagenet.yaml --data TINY_IMAGENET
#   python analysis/tiny_imagenet.py
base:
  arch: small_cnn
  resolution: 32
  batch_size: 64
  steps: 700
axes:
  lr: [0.01, 0.04, 0.16, 0.64]
  lr_wd: [1e-5, 1e-4, 1e-3]
  crop: [random, center]
  seed: [0, 1]
