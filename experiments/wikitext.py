"""The validation and test articles of WikiText-2 (Merity et al., 2016; CC BY-SA), for the studies."""

import re
from pathlib import Path

from experiments import study

HOME = "https://raw.githubusercontent.com/pytorch/examples/main/word_language_model/data/wikitext-2"
SHA256 = {
    "valid": "f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8",
    "test": "d790b833ef8cf03a90db7bf1271b7520b83c45ce07ba3c1a9699df81e239eca0",
}


def paragraphs(workdir: Path) -> list[str]:
    """Without headings, and as released: a space around each word and mark, and `<unk>` for each rare word."""
    lines = []
    for split, sha256 in SHA256.items():
        name = f"wikitext2_{split}.txt"
        path = study.provided(name) or study.download(f"{HOME}/{split}.txt", workdir / name, sha256)
        lines += [line.strip() for line in path.read_text("utf-8-sig").split("\n")]
    return [line for line in lines if line and not line.startswith("= ")]


def sentences(paragraph: str) -> list[str]:
    """A paragraph's sentences, spaced as people write them."""
    text = re.sub(r" @(.)@ ", r"\1", paragraph).replace("<unk>", "_")
    text = re.sub(r'" (.*?) "', r'"\1"', text)
    return [
        re.sub(r"(?<=[(\[$]) | (?=[.,;:!?%)\]]|'(?:s|t|re|ve|ll|d|m)\b)", "", sentence)
        for sentence in re.split(r"(?<= [.!?]) (?=[A-Z_\"])", text)
    ]
