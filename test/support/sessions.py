"""What the stand-ins for `Session` share."""

import copy


class KeepsSnapshots:
    """`snapshots` has each one that was saved, and `resumes_from` is given back."""

    resumes_from = None

    @property
    def snapshots(self):
        return vars(self).setdefault("_snapshots", [])

    async def save_snapshot(self, value, progress):
        self.snapshots.append(copy.deepcopy(getattr(value, "__dict__", value)))
        self.report_progress(progress)

    def load_snapshot(self):
        return copy.deepcopy(self.resumes_from)

    def report_progress(self, fraction):
        pass

    def replica(self, node):
        return 0

    def pieces(self, node):
        return 1
