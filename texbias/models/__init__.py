"""Building, loading and inspecting networks: built-in, torchvision's, timm's and user-defined."""
