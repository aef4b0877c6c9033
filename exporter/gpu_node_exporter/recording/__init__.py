"""Recording figures to a folder, and summarizing recordings and nvidia-smi logs."""
