"""Run the stages of test/gpu apart from each other, and write a report."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from test.gpu.runner import machine, report
from test.gpu.runner.schedule import Schedule
from test.gpu.runner.stage import ROOT, Stage, stage_files

GB_PER_STAGE = 6  # four ranks, each with a CUDA context and NCCL's buffers
GB_SPARE = 20  # for the stages at Nano's shapes, which take more
REFRESH_S = 1
# For the run and for each stage. A CPU is often shared, and there a slow run is no fault.
DEADLINES_S = {"cuda": (450, 200), "cpu": (1200, 600)}


def parse_arguments():
    parser = argparse.ArgumentParser("make test-gpu ARGS=...", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", help=f"by default all: {', '.join(stage_files(ROOT / 'test/gpu'))}")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--out", type=Path, default=ROOT / "gpu-report", help="the folder for report.md and the stages' logs")
    add("--jobs", type=int, help="stages side by side; by default as many as the cores and the GPU allow")
    add("--deadline", type=float, help=f"seconds for the run ({DEADLINES_S['cuda'][0]} on a GPU)")
    add("--stage-deadline", type=float, help=f"seconds for a stage ({DEADLINES_S['cuda'][1]} on a GPU)")
    add("--folder", type=Path, default=ROOT / "test/gpu", help="where the stages' test_NAME.py are")
    arguments = parser.parse_intermixed_args()
    for name, seconds in zip(("deadline", "stage_deadline"), DEADLINES_S[arguments.device], strict=True):
        if getattr(arguments, name) is None:
            setattr(arguments, name, seconds)
    files = stage_files(arguments.folder.resolve())
    if not files:
        parser.error(f"{arguments.folder} has no test_NAME.py")
    if unknown := [name for name in arguments.stages if name not in files]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(files)}")
    if arguments.jobs is not None and arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    return arguments, {name: files[name] for name in arguments.stages or files}


def default_jobs(facts):
    jobs = max(3, len(os.sched_getaffinity(0)))  # more than two cores, since stages also wait
    return (
        max(1, min(jobs, (facts[machine.MEMORY] - GB_SPARE) // GB_PER_STAGE))
        if machine.MEMORY in facts
        else jobs
    )


def main():
    began, signals = time.monotonic(), []
    arguments, files = parse_arguments()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        facts = machine.describe(arguments.device)
    except machine.UnusableError as error:
        sys.exit(f"test-gpu cannot run: {error}.")
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="mstar-gpu-", ignore_cleanup_errors=True) as scratch:
        stages = [Stage(name, file, arguments.device, Path(scratch), out) for name, file in files.items()]
        jobs = arguments.jobs or default_jobs(facts)
        facts["stages side by side"] = jobs
        schedule, refresh_at = Schedule(stages, jobs, arguments.stage_deadline), 0
        print(f"{len(stages)} stages on {facts['device']}, {jobs} at a time", flush=True)
        while not schedule.is_over:
            time.sleep(0.05)
            now = time.monotonic()
            if signals or now > began + arguments.deadline:
                schedule.stop(now, "interrupted" if signals else "timed out")
            ended = schedule.advance(now)
            if ended or schedule.is_over or now > refresh_at:
                for stage in schedule.running:
                    stage.catch_up()
                report.write(out / "report.md", facts, stages, now - began)
                refresh_at = now + REFRESH_S
            for stage in ended:
                print(report.announcement(stage), flush=True)
    print(report.verdict(stages, now - began), f"The report is {out / 'report.md'}")
    sys.exit(any(stage.result != "passed" for stage in stages))


if __name__ == "__main__":
    main()
