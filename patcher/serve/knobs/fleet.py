"""Replicas of one server behind a router, as compose/router.yaml runs them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from patcher.errors import UserError

COMPOSE_REPLICAS = 8
IMAGE = "BASE_IMAGE"


@dataclass(frozen=True)
class Fleet:
    model: str | None = None
    tensor_parallel_size: int = 1
    replicas: int = 1
    router_policy: str | None = None
    """vllm-router's name for it, such as cache_aware."""
    data_parallel_size: int = 1
    options: Mapping[str, object] = field(default_factory=dict)
    """Others that have a variable, by their names in vLLM. None marks what must be unset."""
    image: str | None = None
    """For Compose, unless the user has chosen one."""

    def server_options(self) -> dict[str, object]:
        ranks = self.data_parallel_size if self.data_parallel_size > 1 else None
        sizes = {"tensor_parallel_size": self.tensor_parallel_size, "data_parallel_size": ranks}
        return {**sizes, **self.options}

    def server_variables(self) -> dict[str, str | None]:
        values = ({"model": self.model} if self.model else {}) | self.server_options()
        return {name.upper(): None if v is None else str(v) for name, v in values.items()}

    def compose_variables(self) -> dict[str, str | None]:
        """Each replica gets the next GPUs of one host."""
        if self.replicas > COMPOSE_REPLICAS:
            raise UserError(
                f"Compose runs at most {COMPOSE_REPLICAS} replicas, not {self.replicas}; "
                "save this for Kubernetes"
            )
        routed, size = self.replicas > 1, self.tensor_parallel_size * self.data_parallel_size
        variables = self.server_variables()
        for index in range(COMPOSE_REPLICAS):
            gpus = ",".join(str(index * size + offset) for offset in range(size))
            used = routed and index < self.replicas
            variables[f"REPLICA_{index + 1}_GPUS"] = gpus if used else None
        return variables | {"ROUTER_POLICY": self.router_policy if routed else None}
