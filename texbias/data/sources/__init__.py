"""Dataset and stimulus layouts on disk, and the decoding of their images."""
