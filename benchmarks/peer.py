"""Runs nvitop-exporter for `benchmarks.cost`, in the peers' own virtual environment."""

import os
import sys

import nvitop_exporter.utils


def main() -> int:
    # It would otherwise open a socket towards a public address, to guess its host name.
    nvitop_exporter.utils.get_ip_address = lambda: "127.0.0.1"
    import nvitop_exporter.cli as cli

    cli.get_ip_address = nvitop_exporter.utils.get_ip_address
    if profile := os.environ.get("SIMULATED_PROFILE"):
        from gpu_node_exporter.simulator import install

        install(profile)
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
