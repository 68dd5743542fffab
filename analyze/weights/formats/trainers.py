"""Finds the weights in a trainer's folder."""

import re

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.weights.files import Location
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.text import first_line

from .deepspeed import STATES_FILE, read_deepspeed
from .fsdp import RANK_FILE, read_fsdp
from .megatron_ranks import RANK_FOLDER, read_megatron_ranks
from .vllm_ranks import PART_FILE, read_vllm_ranks

_READERS = (
    (RANK_FILE, read_fsdp),
    (STATES_FILE, read_deepspeed),
    (RANK_FOLDER, read_megatron_ranks),
    (PART_FILE, read_vllm_ranks),
)
_TRACKER, _DEEPSPEED_TRACKER = "latest_checkpointed_iteration.txt", "latest"
_RESUME_FILE = re.compile(r"(optimizer|scheduler|scaler|rng_state)[\w-]*\.(pt|pth|bin)|random_states_\d+\.pkl")


def read_rank_files(weights: Weights, names: list[str]) -> bool:
    """Reads a folder that has files for each rank, if this is one."""
    for pattern, read in _READERS:
        if any(map(pattern.fullmatch, names)):
            read(weights, names)
            return True
    return False


def latest_save(place: Location, names: list[str]) -> Location | None:
    """Megatron, verl and DeepSpeed name their latest save in a text file. verl has a folder for each model in it."""
    for tracker in (_TRACKER, _DEEPSPEED_TRACKER):
        if tracker in names and (file := (place / tracker).file()):
            latest = first_line(file)
            folders = [latest]
            if re.fullmatch(r"[0-9]{1,18}", latest):
                folders = [f"iter_{int(latest):07}", f"global_step_{int(latest)}", latest]
            if found := _first_folder(place, names, folders):
                return found
            raise InputError(f"{file.location.shown} says {latest[:40]!r}, and there is no such save")
    return _first_folder(place, names, ["actor", "dist_ckpt"])


def resume_files(place: Location, names: list[str]) -> list[str]:
    """What a resumed run reads beside the weights. That may be DeepSpeed's folder."""
    tracker = (place / _DEEPSPEED_TRACKER).file() if _DEEPSPEED_TRACKER in names else None
    folder = _first_folder(place, names, [first_line(tracker)]) if tracker else None
    return [*filter(_RESUME_FILE.fullmatch, names), *([folder.name] if folder else [])]


def _first_folder(place: Location, names: list[str], wanted: list[str]) -> Location | None:
    return next((place / name for name in wanted if name in names and (place / name).names() is not None), None)
