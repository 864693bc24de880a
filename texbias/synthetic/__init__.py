"""Generated images: the demo datasets, Navon figures and ImageNet-C."""
