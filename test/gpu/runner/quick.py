"""A pytest plugin against the garbage collector, which takes two seconds of each stage's imports and exit."""

import gc


def pytest_configure():
    gc.set_threshold(200_000)


def pytest_sessionfinish():
    gc.freeze()
