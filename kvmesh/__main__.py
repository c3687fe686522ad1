"""`python -m kvmesh` is the `kvmesh` command."""

from kvmesh.cli import main

main()
