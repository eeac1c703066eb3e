"""Replicas of the server on Ray Serve: `serve run kilnlm.server.replicas:application model=DIR replicas=2`."""

import argparse
from collections.abc import Mapping
from typing import Any, NoReturn

from ray import serve
from starlette.applications import Starlette

from kilnlm.cli import serve as command
from kilnlm.cli.arguments import load_model
from kilnlm.errors import KilnError
from kilnlm.server.access import Access
from kilnlm.server.app import create_app
from kilnlm.server.service import Service

# The options that take no value, and how to turn each off.
SWITCHES = {"portable": [], "speculate": ["--no-speculate"]}


class Replica:
    def __init__(self, arguments: argparse.Namespace, access: Access) -> None:
        model = load_model(arguments, arguments.cache_mb)
        self._app = create_app(Service(model, arguments.max_queue), access)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise KilnError(f"Cannot deploy: {message}.")


def application(options: Mapping[str, Any]) -> Any:
    """Takes `model`, `replicas`, `gpus` for each, and the options of `kilnlm serve` other than its address."""
    parser = _Parser(allow_abbrev=False)
    command.add_service_arguments(parser)
    parser.add_argument("--replicas", type=command.positive, default=1)
    parser.add_argument("--gpus", type=float, default=0)
    words = []
    for name, values in options.items():
        flag = "--" + name.replace("_", "-")
        for value in values if isinstance(values, list) else [values]:
            if name in SWITCHES and str(value).lower() in ("true", "false"):
                words += [flag] if str(value).lower() == "true" else SWITCHES[name]
            else:
                words.append(str(value) if name == "model" else f"{flag}={value}")
    arguments = parser.parse_args(words)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="kilnlm",
        num_replicas=arguments.replicas,
        ray_actor_options={"num_cpus": arguments.threads or 1, "num_gpus": arguments.gpus},
        # With no number of threads and no GPU, a replica takes every core of its machine.
        max_replicas_per_node=None if arguments.threads or arguments.gpus else 1,
        # More than the queue holds, so that a full queue is the replica's 429 and not a wait inside Ray.
        max_ongoing_requests=2 * arguments.max_queue,
        max_queued_requests=arguments.max_queue,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(arguments, command.access_of(arguments))
