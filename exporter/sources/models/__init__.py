"""Describes a model from its config files and the headers of its weights. No tensor is read."""
