"""The report in Markdown, and the lines that are printed as each stage ends."""

PRINTED_CHARACTERS = 600


def verdict(stages, seconds):
    others = [f"{stage.name} ({stage.result})" for stage in stages if stage.result != "passed"]
    passed = f"{len(stages) - len(others)} of {len(stages)} stages passed in {seconds:.0f} s."
    return f"{passed} The others: {', '.join(others)}." if others else passed


def announcement(stage):
    lines = [f"{stage.name:<14}{stage.result:<12}{stage.seconds:4.0f} s"]
    for cause, _ in stage.problems:
        half = PRINTED_CHARACTERS // 2  # both ends: a rank's traceback has its error last
        short = cause if len(cause) <= PRINTED_CHARACTERS else f"{cause[:half]} [...] {cause[-half:]}"
        lines += [f"    {line}" for line in short.splitlines()]
    return "\n".join(lines)


def write(path, facts, stages, seconds):
    tests = [(stage, test) for stage in stages for test in stage.tests]
    parts = ["# make test-gpu", verdict(stages, seconds), _table(["machine", ""], facts.items())]
    rows = [(stage.name, stage.result, f"{stage.seconds:.0f}") for stage in stages]
    parts += ["## Stages", _table(["stage", "result", "seconds"], rows)]
    if rows := [(stage.name, test.name, *each) for stage, test in tests for each in test.figures.items()]:
        parts += ["## Figures", _table(["stage", "test", "figure", "value"], rows)]
    rows = [(stage.name, test.name, test.result, f"{test.seconds:.0f}") for stage, test in tests]
    parts += ["## Tests", _table(["stage", "test", "result", "seconds"], rows)]
    for stage in stages:
        if stage.problems:
            parts += [f"## {stage.name}: {stage.result}", f"Its output and servers' logs: {stage.log.name}"]
        for cause, detail in stage.problems:
            headline = cause.partition("\n")[0]
            parts += [headline, f"````\n{detail.strip()}\n````"] if detail.strip() else [cause]
    draft = path.with_suffix(".partial")  # so that a kill never leaves half a report
    draft.write_text("\n\n".join(parts) + "\n")
    draft.replace(path)


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(value):
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text.replace("|", "\\|").replace("\n", " ")
