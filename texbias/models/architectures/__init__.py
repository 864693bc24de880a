"""The built-in architectures that torchvision and timm lack."""
