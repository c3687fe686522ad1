"""The one configuration model, filled by flags, the config file and `kvmesh.build_app` alike."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

RoutingPolicyName = Literal[
    "kvmesh", "round-robin", "least-loaded", "prefix-threshold", "overlap-cost", "lmetric"
]


class ServeConfig(BaseModel):
    """Everything that `kvmesh serve` can be told."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    address: str | None = None

    model: str = DEFAULT_MODEL
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: Literal["auto", "torch"] = "auto"
    max_model_len: int | None = Field(None, ge=2)
    revision: str | None = None
    download_dir: str | None = None
    served_model_name: str | None = None
    chat_template: str | None = None
    load_format: Literal["auto", "dummy"] = "auto"

    tensor_parallel_size: int = Field(1, ge=1)
    replicas: int | None = Field(None, ge=0)
    min_replicas: int | None = Field(None, ge=0)
    max_replicas: int | None = Field(None, ge=1)
    downscale_delay: float = Field(300.0, ge=0)
    gateways: int = Field(1, ge=1)
    max_num_seqs: int = Field(256, ge=1)
    max_num_batched_tokens: int | None = Field(None, ge=1)
    max_waiting: int = Field(512, ge=0)
    gpus_per_rank: float = Field(1.0, gt=0, le=1)
    drain_timeout: float = Field(30.0, ge=0)
    health_timeout: float = Field(30.0, gt=0)

    block_size: Literal[16, 32, 64, 128, 256] = 64
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    kv_cache_tokens: int | None = Field(None, ge=16)
    host_cache: int | None = Field(None, ge=0)  # bytes for each group
    disk_cache: str | None = None
    disk_cache_size: int = Field(20 * 2**30, ge=0)  # bytes for the whole folder
    routing_policy: RoutingPolicyName = "kvmesh"

    api_key: SecretStr | None = None
    admin_key: SecretStr | None = None

    @property
    def model_name(self) -> str:
        """The name that clients use."""
        return self.served_model_name or self.model
