"""What happens to stored files, and what people call their folders."""

import random

NAMES = ["betas=[0.9,0.95]", "back\\slash", "a b", "*?{x,y}", "100%41", "#1", "a::b", "дом 家"]


def flip(path, at=None, bit=0):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1 << bit
    path.write_bytes(content)


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def each_harm(folder, flips):
    """Deletes, empties, cuts, zeroes and flips bits in each file in turn. Yields what it did, and then undoes it."""
    chance = random.Random(0)
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        sound, size = path.read_bytes(), path.stat().st_size
        for name, content in {"deleted": None, "empty": b"", "cut": sound[: size // 2], "zeroed": bytes(size)}.items():
            path.unlink() if content is None else path.write_bytes(content)
            yield path, name
        for number in range(flips if size else 0):
            at, bit = chance.randrange(size if number % 2 else min(size, 16 * 4**number)), chance.randrange(8)
            path.write_bytes(sound)
            flip(path, at, bit)
            yield path, f"bit {bit} of byte {at}"
        path.write_bytes(sound)
