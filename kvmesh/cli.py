"""The entry point of the `kvmesh` command."""

from kvmesh.shadowing import avoid_shadows


def main() -> None:
    # The commands import `cluster`, so the import path must be safe first.
    avoid_shadows()
    from kvmesh.commands import run

    run()
