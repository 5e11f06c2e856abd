"""Every benchmark, one after another: `python -m benchmarks [--device cuda]`."""

from benchmarks import collectives, cosmos3, group_startup, kept_weights, llama, startup
from benchmarks.report import Row, main


def run(device: str) -> list[Row]:
    return [
        row
        for each in (startup, kept_weights, group_startup, collectives, cosmos3, llama)
        for row in each.run(device)
    ]


if __name__ == "__main__":
    main(run, __doc__)
