"""`lorimer compile`."""

from argparse import Namespace
from pathlib import Path

from lorimer.config_file import load_config
from lorimer.errors import InputError
from lorimer.text import read_text


def compile_pipeline(arguments: Namespace) -> None:
    config_text = ""
    if arguments.config:
        load_config(arguments.config)
        config_text = read_text(arguments.config)
    out: Path = arguments.out
    if out.is_dir():
        raise InputError(f"--out {out} is a folder; name a file")

    from lorimer.pipelines.kubeflow import compile_kfp

    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(compile_kfp(config_text), encoding="utf-8")
    print(out)
