"""`lorimer serve` runs the gateway alone, for a trainer of your own or as a plain chat endpoint."""

from argparse import Namespace

from lorimer.cli.arguments import (
    MODEL_HELP,
    Commands,
    add_address_flags,
    add_command,
    add_set_flag,
    get_flag_names,
    parse_count,
    parse_http_url,
)


def register(commands: Commands) -> None:
    command = add_command(commands, "serve", serve, "run the gateway alone, for a trainer of your own")
    command.add_argument("--model", required=True, help=MODEL_HELP)
    command.add_argument(
        "--engine-url",
        type=parse_http_url,
        metavar="URL",
        help="a vLLM server (default: load the model here)",
    )
    command.add_argument("--engine-model", metavar="NAME", help="which of its models, if it has several")
    add_address_flags(command)
    command.add_argument(
        "--keep-finished",
        type=parse_count,
        default=64,
        metavar="N",
        help="how many finished episodes stay readable (default: 64)",
    )
    command.add_argument(
        "--plain", action="store_true", help="an ordinary endpoint, with one key and no episodes"
    )
    add_set_flag(command, "episode.max_calls=50")


def serve(arguments: Namespace) -> None:
    from lorimer.api.servers.gateway import GatewayOptions, serve_gateway

    options = GatewayOptions(
        model=arguments.model,
        host=arguments.host,
        port=arguments.port,
        engine_url=arguments.engine_url,
        engine_model=arguments.engine_model,
        is_plain=arguments.plain,
        keep_finished=arguments.keep_finished,
        overrides=arguments.set,
        names=get_flag_names("serve"),
    )
    serve_gateway(options)
