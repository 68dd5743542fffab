"""Decides which files a path means."""

import re

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.phrases import listed
from tapreport.analyze.weights.files import File, Location, as_text
from tapreport.analyze.weights.findings import note
from tapreport.analyze.weights.inventory import Weights

from .archives import is_archive
from .hub import cache_hint, cached_model, snapshot_within
from .safetensors import is_safetensors
from .shards import NUMBERED, RANK_SHARD, SUFFIXES, read_index, read_shards, with_siblings
from .trainers import latest_save, read_rank_files, resume_files

# A distributed save without collectives leaves one for each rank.
_METADATA = re.compile(r"(__\d+)?\.metadata")
_INDEX = re.compile(r"(?P<single>.+)\.index(\.\w+)?\.json(\.gz)?")
# In order of preference. Each may be numbered.
_STANDARD = [
    ("model", ".safetensors"),
    ("pytorch_model", ".bin"),
    ("diffusion_pytorch_model", ".safetensors"),
    ("consolidated", ".safetensors"),
    ("adapter_model", ".safetensors"),
    ("adapter_model", ".bin"),
]
_TRAINER_FILE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)[\w-]*\.\w+")
_OTHER_FORMATS = {".gguf": "GGUF", ".onnx": "ONNX", ".h5": "Keras", ".msgpack": "Flax"}


def open_weights(given: str) -> Weights:
    if not given:
        raise InputError("the path of the weights is empty")
    place = Location.of(given)
    if file := place.file():
        return _open_file(file)
    if (names := place.names()) is not None:
        return _open_folder(place, names)
    if snapshot := cached_model(given):
        return _open_folder(snapshot, snapshot.names() or [])
    return _open_replacement(place, cache_hint(given))


def _open_file(file: File) -> Weights:
    place = file.location
    weights = Weights(place.shown, place.parent)
    is_single = _preference(place.name) < len(_STANDARD) and not NUMBERED.fullmatch(place.name)
    weights.is_whole = is_single or bool(_INDEX.fullmatch(place.name))
    if place.name.endswith(".gguf") or file.head(4) == b"GGUF":
        raise InputError(f"{place.shown} is in the GGUF format, which is not supported")
    if place.name == "model_index.json":
        raise _pipeline_refusal(place.parent, place.parent.names() or [])
    if _METADATA.fullmatch(place.name):
        _read_distributed(weights, place.parent.names() or [])
    elif place.name.endswith(".distcp"):
        raise InputError(f"{place.shown} is one part of a distributed checkpoint: give its folder")
    elif _INDEX.fullmatch(place.name):
        _read_indexed(weights, file, [])
    elif place.name.endswith(SUFFIXES) or is_archive(file.head(32)) or is_safetensors(file.head(9)):
        read_shards(weights, [place.name])
    else:
        raise InputError(f"{place.shown} is not safetensors, a torch.save file, an index or a distributed checkpoint")
    return weights


def _open_replacement(place: Location, hint: str) -> Weights:
    """Newer exports have safetensors where older scripts expect pytorch_model.bin."""
    if place.name in ("pytorch_model.bin", "pytorch_model.bin.index.json"):
        for name in ("model.safetensors", "model.safetensors.index.json"):
            if file := (place.parent / name).file():
                weights = _open_file(file)
                message = f"{place.shown} does not exist, so the {name} beside it was read."
                weights.findings.append(note("other_file", f"read {name} instead", message, file=name))
                return weights
    raise InputError(f"{place.shown} does not exist{hint}")


def _open_folder(place: Location, names: list[str]) -> Weights:
    weights = Weights(place.shown, place, is_whole=True)
    candidates = [name for name in names if name.endswith(SUFFIXES) and not name.startswith("._")]
    candidates = [name for name in candidates if not _TRAINER_FILE.fullmatch(name)]
    indexes = sorted(filter(_INDEX.fullmatch, names), key=_preference)
    shards = _without_index(candidates)
    is_export = min(map(_preference, shards + indexes), default=len(_STANDARD)) < len(_STANDARD)
    if "model_index.json" in names and not is_export:
        raise _pipeline_refusal(place, names)
    if any(_METADATA.fullmatch(name) or name.endswith(".distcp") for name in names) and (
        not shards or any(name.endswith(".distcp") for name in names)
    ):
        _read_distributed(weights, names)
    elif not is_export and read_rank_files(weights, names):
        pass
    elif indexes and _preference(indexes[0]) <= min(map(_preference, shards), default=len(_STANDARD)):
        if (index := (place / indexes[0]).file()) is None:
            raise InputError(f"{(place / indexes[0]).shown} is not a file")
        weights.needs_config = True
        _read_indexed(weights, index, candidates)
    elif shards:
        weights.needs_config = shards[0].endswith((".safetensors", ".bin")) and not RANK_SHARD.fullmatch(shards[0])
        read_shards(weights, with_siblings(shards))
    elif inner := snapshot_within(place, names) or latest_save(place, names):
        weights = _open_folder(inner, inner.names() or [])
        weights.other_files += [(place / "critic").shown] if "critic" in names else []
        return weights
    elif "common.pt" in names or "config.json" in names or "adapter_config.json" in names:
        return _without_weights(weights, names, candidates)
    else:
        raise _nothing_to_read(place, names, candidates)
    read = {file.name for file in weights.files}
    weights.companions += [name for name in resume_files(place, names) if name not in read]
    weights.other_files = sorted(set(map(as_text, candidates)) - read - set(weights.companions))
    return weights


def _preference(name: str) -> int:
    for number, (stem, suffix) in enumerate(_STANDARD):
        if re.fullmatch(rf"{stem}(-\d+-of-\d+)?{suffix}(\.index\.json(\.gz)?)?", name):
            return number
    return len(_STANDARD)


def _without_index(names: list[str]) -> list[str]:
    """The files that make up one model, or none if that is not clear."""
    best = min(map(_preference, names), default=len(_STANDARD))
    if best < len(_STANDARD):
        chosen = [name for name in names if _preference(name) == best]
        return [name for name in chosen if not NUMBERED.fullmatch(name)] or chosen
    safetensors = [name for name in names if name.endswith(".safetensors")]
    others = [name for name in names if name != "common.pt"]
    return safetensors or (others if len(others) == 1 or all(map(NUMBERED.fullmatch, others)) else [])


def _read_indexed(weights: Weights, file: File, beside: list[str]) -> None:
    index = read_index(file)
    weights.index = file.name
    indexed = sorted(set(index.values()))
    # A shard of the same series that the index forgets still belongs to the model.
    read_shards(weights, sorted({*indexed, *set(with_siblings(indexed)).intersection(beside)}), index)


def _read_distributed(weights: Weights, names: list[str]) -> None:
    from .dcp import read_dcp  # only when needed, as start-up is most of a short run

    metadata = [".metadata"] if ".metadata" in names else list(filter(_METADATA.fullmatch, names))
    read_dcp(weights, metadata or [".metadata"], "common.pt" in names)


def _without_weights(weights: Weights, names: list[str], candidates: list[str]) -> Weights:
    """A save that died before it wrote the weights."""
    if set(candidates) - {"common.pt"} or any(name.endswith(tuple(_OTHER_FORMATS)) for name in names):
        raise _nothing_to_read(weights.folder, names, candidates)
    missing = "model.safetensors" if "config.json" in names else "adapter_model.safetensors"
    read_shards(weights, [".metadata" if "common.pt" in names else missing])
    return weights


def _pipeline_refusal(place: Location, names: list[str]) -> InputError:
    parts = [as_text(name) for name in names if any(file.endswith(SUFFIXES) for file in (place / name).names() or [])]
    choice = f": {listed(parts)}" if parts else ""
    return InputError(f"{place.shown} is a diffusers pipeline. Give the folder of one of its models{choice}")


def _nothing_to_read(place: Location, names: list[str], candidates: list[str]) -> InputError:
    for suffix, label in _OTHER_FORMATS.items():
        if not candidates and (files := [as_text(name) for name in names if name.endswith(suffix)]):
            return InputError(f"{place.shown} holds {listed(files, 3)}, and the {label} format is not supported")
    if candidates:
        return InputError(f"{place.shown} holds {listed(candidates)}: give the path of one")
    found = f"It holds {listed(map(as_text, names))}" if names else "It is empty"
    return InputError(f"{place.shown} has no safetensors, torch.save file or distributed checkpoint. {found}")
