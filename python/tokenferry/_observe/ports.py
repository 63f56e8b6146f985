"""The one failure of the metrics that an engine survives."""

from tokenferry.errors import Error


class PortInUse(Error):
    pass
