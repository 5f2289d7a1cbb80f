"""An NVIDIA GPU, through its driver alone."""
