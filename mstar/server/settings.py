"""What the command line says about the HTTP server, and about what clients call the model."""

from dataclasses import dataclass

from mstar.models import Refused

KEEP_ALIVE_S = 120  # longer than gateways pool a connection, or they would send on one that is being closed


@dataclass(frozen=True)
class HttpSettings:
    api_key: str | None = None
    root_path: str = ""  # with a slash before it and none after
    allowed_origins: tuple[str, ...] = ()
    keep_alive_s: int = KEEP_ALIVE_S
    model_names: tuple[str, ...] = ()  # with none, a request may name any model
    allowed_hosts: tuple[str, ...] = ()  # with no key: the names besides localhost and addresses, or *


@dataclass(frozen=True)
class ModelNames:
    configured: str  # the deployment's `model`
    served: tuple[str, ...]  # by --served-model-name

    @property
    def listed(self) -> tuple[str, ...]:
        return self.served or (self.configured,)

    @property
    def first(self) -> str:
        """The one that replies carry."""
        return self.listed[0]

    def check(self, requested: object) -> None:
        """Clients must name some model, so any name means ours unless the operator has chosen names."""
        if self.served and requested not in (None, ""):
            self.check_listed(requested)

    def check_listed(self, name: object) -> None:
        if name not in self.listed:
            message = f"this server's model is {' or '.join(self.listed)}"
            raise Refused(message, "model", status=404, code="model_not_found")
