"""Load on a Ray cluster of several nodes, while its parts are killed, frozen and scaled."""
