"""Decoded images, FFCV packs and augmentation: from a subset to batches on a device."""
