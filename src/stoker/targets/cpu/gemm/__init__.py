"""GEMMs and convolutions: microkernels, packing and blocking; Winograd; depthwise."""
