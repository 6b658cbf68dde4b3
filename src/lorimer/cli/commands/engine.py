"""`lorimer engine` runs a model server, which a run samples from and sends its weights to."""

from argparse import SUPPRESS, Namespace

from lorimer.cli.arguments import Commands, add_address_flags, add_command, add_set_flag, get_flag_names


def register(commands: Commands) -> None:
    command = add_command(commands, "engine", engine, "run a model server, for a run's engine.url")
    command.add_argument("--model", required=True, help="a folder, a Hugging Face name or s3://bucket/folder")
    add_address_flags(command)
    add_set_flag(command, "engine.gpus=2")

    # A run passes these to a server that it starts by itself.
    command.add_argument("--run", help=SUPPRESS)
    command.add_argument("--lease", help=SUPPRESS)
    command.add_argument("--revision", help=SUPPRESS)


def engine(arguments: Namespace) -> None:
    from lorimer.core.scratch import use_scratch_folder

    use_scratch_folder()

    from lorimer.api.servers.engine import ModelServerOptions, serve_model, serve_model_for_run
    from lorimer.core.mounts import load_mounted_variables

    load_mounted_variables()
    options = ModelServerOptions(
        arguments.model, arguments.revision, arguments.host, arguments.port, get_flag_names("engine")
    )
    if arguments.run:
        serve_model_for_run(options, arguments.run, arguments.lease)
    else:
        serve_model(options, arguments.set)
