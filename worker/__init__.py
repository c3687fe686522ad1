"""A worker group: scheduler, block cache and tiers, ranks, models, sampling and kernels."""
