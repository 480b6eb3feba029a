"""An adapter as plain data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class AdapterWeights:
    # For each decoder layer, a safetensors file with `down`, `up` and `scale` of each module that it changes.
    layers: tuple[bytes, ...] = field(repr=False)
    digest: bytes  # Of those, and so part of the prefix cache keys of the adapter's requests.


@dataclass(frozen=True, slots=True)
class InstallAdapterLayer:
    """Puts one layer of an adapter into a slot, in place of what was there."""

    slot: int
    layer: int
    tensors: bytes = field(repr=False)

    @property
    def bulk_bytes(self) -> int:
        return len(self.tensors)
