"""Models that answer requests: from an export, from a checkpoint, or from a follower."""
