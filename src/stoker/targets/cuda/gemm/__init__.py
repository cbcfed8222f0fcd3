"""GEMMs and convolutions: main loops, the tile scheduler, the cost model and cuBLASLt."""
