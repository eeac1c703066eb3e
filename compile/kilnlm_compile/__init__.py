"""The kilnlm compiler: a checkpoint in, an artifact out."""
