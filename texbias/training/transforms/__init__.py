"""Batch augmentations on the device. Their parameters are sampled on the host, from (seed, step)."""
