"""The steps of a sampler's chain. `base.py` has the two kinds; `sampler.py` puts them in order."""
