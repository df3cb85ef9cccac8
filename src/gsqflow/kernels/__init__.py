"""Faster routes to results that plain PyTorch also gives."""
