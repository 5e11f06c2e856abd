"""`make test-gpu`: runs each test/gpu/test_*.py as a stage with processes of its own, and writes a report."""
