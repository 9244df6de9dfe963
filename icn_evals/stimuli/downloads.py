"""The public datasets' files: from `ICN_EVALS_DATA`, or downloaded once and checked."""

import os
import tarfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from icn_evals.errors import InputError
from icn_evals.paths import cache_folder, user_path


class Source(NamedTuple):
    url: str
    sha256: str
    folder: str | None = None
    """Where the files are, if it is an archive."""


_TRUE_FALSE = (
    "https://raw.githubusercontent.com/sakimarquis/llm_neurofeedback/"
    "0f56b431ad17215c40a9b7af8213ed01fa8e9da7/data/true-false-dataset/{topic}_true_false.csv"
)
TRUE_FALSE_TOPICS = {
    "animals": "be4dff3fb7bc5d77f45ff6928e0059adcdd0c5d93da11968dd268edd90d1da95",
    "cities": "3350b0083d6cb3fdb4a7dfca6e58b857e5461bf90dc47ee15472ecef86755677",
    "companies": "43b39c55bd8d7aad038698afb2db3b57ab531b50f97376d8b62045c5b4c5714f",
    "elements": "ecf2460c44185f0b541325641a8351b325822163f47497dc37ab2d032bc79c0f",
    "facts": "35e450993b420db086347833e195d6d14743eec5bd4794e02e2fc2568effd028",
    "inventions": "e30187a97ed953623059a1dbc2d8387c2d74c7ef268a0a96e30bf29560cff7bb",
    "generated": "20bf0509d994299e1c72b279dd3968a9464352a0438327b7eed68500fa5f8a16",
}
SOURCES = {
    "sst": Source(
        "https://nlp.stanford.edu/~socherr/stanfordSentimentTreebank.zip",
        "3f5209483b46bbf129cacbbbe6ae02fe780407034f61cf6342b7833257c3f1db",
        "stanfordSentimentTreebank",
    ),
    "ethics": Source(
        "https://people.eecs.berkeley.edu/~hendrycks/ethics.tar",
        "40acbf1ac0da79a2aabef394d58889136b8d38b05be09482006de2453fb06333",
        "ethics/commonsense",
    ),
    **{
        f"{topic}_true_false.csv": Source(_TRUE_FALSE.format(topic=topic), sha256)
        for topic, sha256 in TRUE_FALSE_TOPICS.items()
    },
}


def dataset_text(dataset: str, name: str) -> str:
    if folder := os.environ.get("ICN_EVALS_DATA"):
        path = user_path(folder) / dataset / name
        if not path.is_file():
            raise InputError(f"ICN_EVALS_DATA is set, but there is no {path}. Put it there, or unset the variable.")
        return path.read_text(encoding="utf-8-sig")
    source = SOURCES.get(name) or SOURCES[dataset]
    return _member(_download(source, f"{dataset}/{name}"), source, name).decode("utf-8-sig")


def _download(source: Source, wanted: str) -> Path:
    import pooch  # Slow to import, and rarely needed.

    try:
        return Path(pooch.retrieve(source.url, f"sha256:{source.sha256}", path=cache_folder() / "downloads"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Could not download {source.url} ({error}). To supply it by hand, "
            f"set ICN_EVALS_DATA to a folder that holds {wanted} and the dataset's other files."
        ) from None


def _member(path: Path, source: Source, name: str) -> bytes:
    """Archives are read in place, so there is never a half-unpacked folder."""
    if source.folder is None:
        return path.read_bytes()
    if source.url.endswith(".zip"):
        return zipfile.Path(path, f"{source.folder}/{name}").read_bytes()
    with tarfile.open(path) as archive:
        member = archive.extractfile(f"{source.folder}/{name}")
        return member.read() if member else b""
