"""Rewrites of loss functions."""
