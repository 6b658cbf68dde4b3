"""The pipeline for Kubeflow Pipelines 2.5 and later."""

import tempfile
from pathlib import Path
from typing import Any

from kfp import compiler, dsl, kubernetes

from lorimer.components import stages
from lorimer.stages.names import FIRST_STAGE, LAST_STAGE, ROUND_STAGES

_MOUNT = "/lorimer"


def compile_kfp(config_text: str) -> str:
    @dsl.pipeline(name="lorimer")
    def pipeline(
        run: str = f"{_MOUNT}/run",
        config: str = config_text,
        image: str = stages.DEFAULT_IMAGE,
        volume: str = "lorimer",
    ) -> None:
        """Train a model by reinforcement learning to be a good agent in any harness.

        Args:
            run: The run's folder, under /lorimer. The same folder again resumes.
            config: The run's settings, as TOML.
            image: An image built from images/Dockerfile.
            volume: A ReadWriteMany claim, which every stage mounts at /lorimer.
        """
        prepare = _task(FIRST_STAGE, image, volume, run=run, config=config)
        # KFP has no recursion. This limit is on iterations, so rollout and train still run together.
        with dsl.ParallelFor(prepare.outputs["rounds"], parallelism=1) as number:
            rounds = _one_round(run=run, round=number, image=image, volume=volume)
            rounds.set_caching_options(False)
        _task(LAST_STAGE, image, volume, run=run).after(rounds)

    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        file = Path(scratch, "pipeline.yaml")
        compiler.Compiler().compile(pipeline, str(file))
        text = file.read_text()
    # kfp's header comment quotes each default, and spills out of the comment if one has several lines.
    return text[text.rindex("\ncomponents:\n") + 1 :]


def _task(stage: str, image: str, volume: str, **inputs: Any) -> Any:
    task = getattr(stages, stage)(**inputs)
    resources = stages.RESOURCES[stage]
    task.set_container_image(image).set_cpu_request(resources.cpus).set_memory_request(resources.memory)
    # The store decides what is done. KFP's cache would skip a stage whose parameters look the same.
    task.set_caching_options(False)
    return kubernetes.mount_pvc(task, pvc_name=volume, mount_path=_MOUNT)


@dsl.pipeline(name="round")
def _one_round(run: str, round: int, image: str, volume: str) -> None:
    tasks: dict[str, Any] = {}
    for stage, after in ROUND_STAGES.items():
        tasks[stage] = _task(stage, image, volume, run=run, round=round).after(
            *(tasks[name] for name in after)
        )
