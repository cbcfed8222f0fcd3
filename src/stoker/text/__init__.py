"""Generating text with an exported decoder: its folder, its chat template, and the choice of each token."""
