"""Compresses the end of a file of weights, for c/compression.h to restore in place.

The bytes at one position of each 8-byte word form a plane, and each plane of a block is coded by itself with rANS. The
planes that hold the exponents of floats shrink to a third, which is twice what gzip gains on the whole.
"""

import struct

import numpy as np

from ilc.runtime.artifact import Bytes, as_entry

# As in c/compression.h.
BLOCK, _PLANES, _PRECISION = 1 << 17, 8, 12
_RAW, _CODED, _STATE = b"\0", b"\1", struct.Struct("<I")
# A plane that would shrink by less is not worth decoding.
_LEAST_GAIN = 0.02


def compress_tail(weights: Bytes, excess: int) -> tuple[int, Bytes]:
    """Where the compressed part starts, and that part. It takes as few blocks as will save `excess` bytes.

    If that is out of reach, it takes those that save the most. The weights are a whole number of words.
    """
    blocks, saved, best = list[bytes](), 0, (0, 0)
    starts = range(0, len(weights), BLOCK)
    for start in reversed(starts):
        if saved >= excess:
            break
        block = weights[start : start + BLOCK]
        blocks.append(b"".join(map(_plane, block.reshape(-1, _PLANES).T)))
        saved += len(block) - len(blocks[-1])
        best = max(best, (saved, len(blocks)))
    count = best[1]
    return starts[-count] if count else len(weights), as_entry(b"".join(reversed(blocks[:count])))


def _plane(symbols: Bytes) -> bytes:
    counts = np.bincount(symbols, minlength=256)
    is_seen = counts > 0
    # Each symbol that occurs has one slot, and the other slots are shared out by the counts.
    shared = np.cumsum(counts) * ((1 << _PRECISION) - is_seen.sum()) // len(symbols)
    firsts = np.array([0, *(shared + np.cumsum(is_seen))], "<u2")
    bits = counts[is_seen] @ (_PRECISION - np.log2(np.diff(firsts)[is_seen]))
    forms = [_RAW + symbols.tobytes()]
    if bits / 8 + firsts.nbytes < (1 - _LEAST_GAIN) * len(symbols):
        forms.append(_CODED + firsts.tobytes() + _encode(symbols.tolist(), firsts.tolist()))
    return min(forms, key=len)  # restoring in place relies on no plane growing by more than its flag


def _encode(symbols: list[int], firsts: list[int]) -> bytes:
    """The last state, and then the 16-bit words in the order that the decoder takes them."""
    frequencies, state, words = np.diff(firsts).tolist(), 1 << 16, []
    for symbol in reversed(symbols):
        frequency = frequencies[symbol]
        if state >> 32 - _PRECISION >= frequency:
            words.append(state & 0xFFFF)
            state >>= 16
        state = (state // frequency << _PRECISION) + state % frequency + firsts[symbol]
    return _STATE.pack(state) + np.array(words[::-1], "<u2").tobytes()
