"""The schema of a folder's manifest, and of the metadata in a table's `state_dict`. docs/embedding.md describes it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

_Key = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Count = Annotated[int, Field(ge=0, lt=2**62)]
_Size = Annotated[int, Field(ge=1, lt=2**31)]
_Float32 = Annotated[float, Field(ge=-3.4028234e38, le=3.4028235e38)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _File(_Strict):
    name: str
    rank: _Count
    sha256: str


class _Lookup(_Strict):
    model_config = ConfigDict(extra="forbid")
    missing_value: _Float32 | None
    default_key: _Key | None
    padding_key: _Key | None
    completion_key: _Key | None


class _Followed(_Strict):
    steps: _Count
    first_slot: _Float32


class _Mapped(_Strict):
    kind: Literal["mapped"]
    dim: _Size
    capacity: _Size
    files: list[_File] = Field(min_length=1)


class _Hash(_Strict):
    kind: Literal["hash"]
    dim: _Size
    step: _Count
    ranks: _Size
    lookup: _Lookup | None = None  # version 1 has none


class _TrainedHash(_Hash):
    state: str
    slots: int = Field(ge=0, le=3)
    last_export: Annotated[tuple[str, _Size], Field(strict=False)] | None
    followed: _Followed | None = None


class _ExportedTable(_Hash):
    files: list[_File]

    @model_validator(mode="before")
    @classmethod
    def _has_no_state(cls, metadata: Any) -> Any:
        if isinstance(metadata, dict) and metadata.keys() & {"state", "slots", "followed"}:
            raise ValueError("an export holds no optimiser state")
        return metadata


class _CheckpointedTable(_TrainedHash):
    files: list[_File]


class Export(_Strict):
    kind: Literal["export"]
    identity: str
    parts: list[dict[str, Annotated[_ExportedTable | _Mapped, Field(discriminator="kind")]]] = Field(min_length=1)


class Checkpoint(_Strict):
    kind: Literal["checkpoint"]
    identity: str
    parts: list[dict[str, Annotated[_CheckpointedTable | _Mapped, Field(discriminator="kind")]]] = Field(
        min_length=1, max_length=1
    )


class StateDictMetadata(_TrainedHash):
    version: Literal[2]
    rank: _Count

    @model_validator(mode="after")
    def _is_a_rank(self) -> Self:
        if self.rank >= self.ranks:
            raise ValueError("rank must be below ranks")
        return self


def validate(origin: object, schema: type[BaseModel], contents: Any) -> None:
    try:
        schema.model_validate(contents)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ValueError(f"{origin} is malformed at {place!r}: {first['msg']}") from None
