"""What the admin routes send and receive: maintenance mode and named tokens."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from app.wire import Name

SECRET_HEADER = "X-Towline-Secret"
HOLDS_EVERYWHERE_S = 2  # By then every web process has heard of a change.

Secret = Annotated[
    str,
    Meta(pattern=r"\A[!-~]{1,200}\Z", description="1 to 200 ASCII characters, without spaces"),
]
Kind = Annotated[
    Literal["producer", "worker", "reader"], Meta(description="producer, worker or reader")
]
TokenName = Annotated[
    str,
    Meta(
        pattern=r"\A[A-Za-z0-9][A-Za-z0-9._@-]{0,63}\Z",
        description="up to 64 letters, digits and . _ @ -, starting with a letter or a digit",
    ),
]
Names = Annotated[
    list[Name], Meta(min_length=1, max_length=100, description="a list of 1 to 100 names")
]


class GoDown(Struct, forbid_unknown_fields=True):
    secret: Secret | None = None


class MaintenanceState(Struct):
    down: bool
    since: datetime | None
    has_secret: bool
    running: int


class NewToken(Struct, forbid_unknown_fields=True):
    """None stands for every type, or every queue."""

    name: TokenName
    kind: Kind
    types: Names | None = None
    queues: Names | None = None


class TokenInfo(Struct):
    name: str
    kind: Kind
    types: list[str] | None
    queues: list[str] | None
    created_at: datetime
    revoked_at: datetime | None


class CreatedToken(TokenInfo):
    token: str  # Only its hash is kept.


class TokenList(Struct):
    tokens: list[TokenInfo]
