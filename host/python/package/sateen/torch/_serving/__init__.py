"""An exported model in plain PyTorch."""
