"""Test the kernels, sharding and resuming on this hardware, and find its fastest settings."""

import argparse
import dataclasses

import gptjax
from gptjax.cli import flags
from gptjax.cli.output import print_json
from gptjax.system import console
from gptjax.system.errors import require

EXAMPLE = "gptjax check --workdir=gs://my-bucket/runs --config=125m"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", metavar="DIR", help="where to try saving; what is there is left alone")
    flags.add_config(parser, required=False)
    flags.add_hosts(parser)


def run(args: argparse.Namespace) -> int:
    require(args.config or not args.overrides, "--config.KEY=VALUE needs a --config to change.")
    config = gptjax.load_config(args.config, args.overrides) if args.config else None

    import jax

    gptjax.connect(args.coordinator, args.num_processes, args.process_id)
    console.note(f"Checking {jax.device_count()} x {jax.devices()[0].device_kind} with JAX {jax.__version__}.")
    status = 0
    for result in gptjax.check(args.workdir, config):
        status |= not result.ok
        if args.json:
            print_json(dataclasses.asdict(result))
        elif jax.process_index() == 0:
            print(console.printable(f"{'ok' if result.ok else 'FAILED':6} {result.name}: {result.detail}"), flush=True)
    return status
