"""Logits that are never materialized, and `patch`, which puts them into a model."""
