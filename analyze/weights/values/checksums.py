"""Holds the files to the checksums that they already have."""

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.weights.findings import DamageError, fault
from tapreport.analyze.weights.inventory import Checksum, Weights
from tapreport.analyze.weights.work import Workers


def check_checksums(workers: Workers, weights: Weights) -> tuple[list[Finding], Coverage]:
    damaged = {finding.file for finding in weights.findings if finding.kind.endswith("_shard")}
    checksums = [checksum for checksum in weights.checksums if checksum.file not in damaged]
    results = workers.each("checksums", checksums, lambda checksum: checksum.size, lambda checksum: checksum.holds())
    # Whatever cannot be read at all is reported when its values are.
    findings = [_finding(checksum) for checksum, holds in results if not holds and not isinstance(holds, DamageError)]
    otherwise = "only a torch.save zip and a file in the hub's cache have one"
    return findings, Coverage.of("checksums", len(checksums), count(len(checksums), "checksum"), otherwise)


def _finding(checksum: Checksum) -> Finding:
    file, tensor = checksum.file, next(iter(checksum.tensors), None)
    what = f"The data of {listed(checksum.tensors, 4)} in {file}" if tensor else file
    message = f"{what} does not have {checksum.source}: it changed after it was written."
    return fault("bad_checksum", f"{tensor or file} fails its checksum", message, tensor=tensor, file=file)
