"""The checks on a tap in our own format. To add one, write a `Check` and list it here."""

from tapreport.tap.format.records import Step

from .abrupt_end import AbruptEndCheck
from .adapters import AdapterCheck
from .base import Check
from .blind_spots import BlindSpotCheck
from .cache import CacheCheck, LoadCheck
from .continuity import FedTokenCheck, PositionCheck
from .counters import CounterCheck
from .frozen import FrozenCheck
from .live_weights import LiveWeightsCheck
from .nonfinite import NonFiniteCheck
from .ranks import RankCheck
from .recorded_twins import RecordedTwinCheck
from .sampler import SamplerCheck
from .seeds import SeedCheck
from .twins import TwinCheck

CHECKS: list[type[Check[Step]]] = [
    TwinCheck,
    RecordedTwinCheck,
    CounterCheck,
    PositionCheck,
    FedTokenCheck,
    CacheCheck,
    LoadCheck,
    AdapterCheck,
    NonFiniteCheck,
    FrozenCheck,
    SamplerCheck,
    SeedCheck,
    RankCheck,
    LiveWeightsCheck,
    BlindSpotCheck,
    AbruptEndCheck,
]
