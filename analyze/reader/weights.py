"""Finds a rank's last record of its weights, without decoding its steps."""

from tapreport.analyze.result.errors import wrong_shape
from tapreport.tap.format.codec import decode
from tapreport.tap.format.weights import KEY, WeightsRecord

from .lines import locate, open_file, parse_line
from .segments import Segment


def last_weights_record(segments: list[Segment]) -> WeightsRecord | None:
    marker = KEY.encode()
    for segment in reversed(segments):
        last, offset = None, segment.start
        with open_file(segment.path) as file:
            while (segment.end is None or offset < segment.end) and (line := file.line_at(offset)):
                if marker in line[:32] and (fields := parse_line(line)) and KEY in fields:
                    last = fields[KEY], offset
                offset += len(line)
        if last is not None:
            try:
                return decode(WeightsRecord, last[0])
            except ValueError as error:
                raise wrong_shape(locate(segment.path, last[1]), error) from None
    return None
