"""FarmHash's Fingerprint64, which defines LSH_PROJECTION. Its Python packages have no wheels for this Python."""

MASK = 2**64 - 1
K0, K1, K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def compute_fingerprint64(data: bytes) -> int:
    """`data` has at least 4 bytes."""
    length = len(data)
    factor = K2 + 2 * length
    if length < 8:
        return _hash_pair(length + (_read_word(data[:4]) << 3), _read_word(data[-4:]), factor)
    first, last = _read_word(data), _read_word(data, -8)
    if length <= 16:
        first += K2
        return _hash_pair(_rotate(last, 37) * factor + first, (_rotate(first, 25) + last) * factor, factor)
    if length > 64:
        return _hash_blocks(data)

    def mix(a: int, b: int, c: int, d: int, offset: int) -> tuple[int, int]:
        left = _rotate(a + b, 43) + _rotate(c, 30) + d
        return left, _hash_pair(left, a + _rotate(b + offset, 18) + c, factor)

    first *= K1 if length <= 32 else K2
    left, result = mix(first, _read_word(data, 8), last * factor, _read_word(data, -16) * K2, K2)
    if length <= 32:
        return result
    tail = (left + _read_word(data, -32)) * factor, (result + _read_word(data, -24)) * factor
    return mix(_read_word(data, 16) * factor, _read_word(data, 24), *tail, first)[1]


def _hash_blocks(data: bytes) -> int:
    y = 81 * K1 + 113
    x, z, v, w = 81 * K2 + _read_word(data), _xor_shift((y * K2 + 113) & MASK) * K2, (0, 0), (0, 0)
    blocks = [data[start : start + 64] for start in range(0, len(data) - 64, 64)]
    factor, weight = K1, 1
    for index, block in enumerate([*blocks, data[-64:]]):
        if index == len(blocks):
            factor, weight, remainder = K1 + ((z & 0xFF) << 1), 9, (len(data) - 1) % 64
            v, w = (v[0] + w[0] + remainder, v[1]), (v[0] + 2 * (w[0] + remainder), w[1])
        x = (_rotate(x + y + v[0] + _read_word(block, 8), 37) * factor) ^ (w[1] * weight)
        y = _rotate(y + v[1] + _read_word(block, 48), 42) * factor + v[0] * weight + _read_word(block, 40)
        z = _rotate(z + w[0], 33) * factor
        v, w = (
            _hash_half_block(block[:32], v[1] * factor, x + w[0]),
            _hash_half_block(block[32:], z + w[1], y + _read_word(block, 16)),
        )
        x, z = z, x
    left = _hash_pair(v[0], w[0], factor) + _xor_shift(y) * K0 + z
    return _hash_pair(left, _hash_pair(v[1], w[1], factor) + x, factor)


def _hash_half_block(data: bytes, a: int, b: int) -> tuple[int, int]:
    words = [_read_word(data, start) for start in range(0, 32, 8)]
    start = a + words[0]
    end = start + words[1] + words[2]
    return (end + words[3]) & MASK, (_rotate(b + start + words[3], 21) + _rotate(end, 44) + start) & MASK


def _hash_pair(u: int, v: int, factor: int) -> int:
    return _xor_shift((v ^ _xor_shift((u ^ v) * factor)) * factor) * factor & MASK


def _xor_shift(x: int) -> int:
    return (x & MASK) ^ ((x & MASK) >> 47)


def _rotate(x: int, bits: int) -> int:
    return ((x & MASK) >> bits | x << (64 - bits)) & MASK


def _read_word(data: bytes, start: int = 0) -> int:
    return int.from_bytes(data[start:][:8], "little")
