"""AdaIN style transfer (Huang & Belongie 2017): stylized datasets, and cue-conflict stimuli."""
