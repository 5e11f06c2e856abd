"""Every benchmark, one after another: `python -m benchmarks [--device cuda]`."""

from benchmarks import (
    batch,
    collectives,
    compiling,
    cosmos3,
    families,
    front_door,
    group_startup,
    job_store,
    kept_weights,
    llama,
    memory,
    meshes,
    resuming,
    robot,
    roofline,
    startup,
)
from benchmarks.report import Row, main

BENCHMARKS = (
    startup,
    front_door,
    kept_weights,
    resuming,
    job_store,
    batch,
    robot,
    group_startup,
    collectives,
    cosmos3,
    families,
    meshes,
    compiling,
    llama,
    memory,
    roofline,
)


def run(device: str) -> list[Row]:
    return [row for each in BENCHMARKS for row in each.run(device)]


if __name__ == "__main__":
    main(run, __doc__)
