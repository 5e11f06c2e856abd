"""A user's model that knows nothing of kept weights. It answers with the sum of what it has loaded."""

from mstar.models import Model, Output


class Summer(Model):
    nodes = {"sum": "test.support.kept_nodes:Sum"}  # noqa: RUF012

    def accept(self, request):
        return request

    async def run(self, session, job):
        session.emit(Output("text", str(await session.call("sum", "total")).encode()))
