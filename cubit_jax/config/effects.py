"""What changing a config key does. Each key says so once, in its annotation, or takes its section's `effect`."""

from enum import Enum


class Effect(Enum):
    IDENTITY = "makes another run, so it cannot change on resuming"
    EXPERIMENT = "changes what is learned"
    NAME = "names something for which a fingerprint or another key stands"
    SPEED = "changes the result only by rounding"
    WATCHING = "changes only how the run is logged, validated or saved"

    @property
    def changes_learning(self) -> bool:
        return self in (Effect.IDENTITY, Effect.EXPERIMENT)
