"""A table as PyTorch sees it: a parameter with a row for every id, and its gradient."""
