"""Find files on a disk or in a bucket, and tell images from what lies among them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from PIL import Image

from gpupipe.errors import DataError, warn

IMAGE_EXTENSIONS = frozenset(
    """jpg jpeg jpe jfif mpo png apng bmp dib gif tif tiff webp pbm pgm ppm pnm dcm dicom jp2 j2k
    avif heic heif tga""".split()  # noqa: SIM905
)
_OTHER_EXTENSIONS = frozenset(
    """txt md rst json jsonl csv tsv xml yaml yml toml ini cfg log html htm pdf doc docx xls xlsx py
    pyc ipynb sh zip tar gz tgz bz2 xz 7z npy npz mat h5 pkl pt cache db names cls md5 sha256 xmp
    aae url lnk bak tmp part crdownload mp4 mov avi""".split()  # noqa: SIM905
)
_OTHER_NAMES = frozenset({"license", "licence", "readme", "notice", "copying", "dicomdir"})
_LITTER = frozenset(
    {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir", "#recycle"}
    | {"$recycle.bin", "system volume information", "lost+found", "__pycache__", "paxheader"}
)
_LITTER_ENDS = (":zone.identifier", "_$folder$", "@synoresource", "@synoeastream", "~")
# A DICOM file with no preamble begins with an early element of group 2 or 8.
DICOM_SIGNATURE = re.compile(
    rb".{128}DICM|(DICM)?[\2\x08]\0[\0-\x20]\0(UL|OB|UI|CS|DA|.\0\0\0)", re.DOTALL
)
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|P[1-6]\s"
    rb"|\0\0\0\x0cjP  |\xff\x4f\xff\x51|.{4}ftyp(avif|heic|mif1)|" + DICOM_SIGNATURE.pattern,
    re.DOTALL,
)
_SIGNATURE_BYTES = 132


def is_litter(name: str) -> bool:
    """Whether a file name, or any part of a relative path, was left by an OS or a tool."""
    if "/" in name:
        return any(map(is_litter, name.split("/")))
    if name.startswith("."):
        return name not in (".", "..")
    lower = name.lower()
    return lower in _LITTER or lower.endswith(_LITTER_ENDS)


def is_remote(path: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path) is not None


def absolute(path: Any, argument: str = "path") -> str:
    """A user's path as text that means the same from any working folder."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{argument} must be a path; got {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise ValueError(f"{argument} must be a path; got {text!r}.")
    return (
        text.rstrip("/") if is_remote(text) else slashed(os.path.abspath(os.path.expanduser(text)))
    )


def slashed(path: str) -> str:
    """All of this package parts paths at "/", which Windows takes too."""
    return path.replace(os.path.sep, "/")


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def extension(name: str) -> str:
    """In lower case, with no dot. Empty if there is none."""
    _, dot, end = name.rpartition(".")
    return end.lower() if dot and "/" not in end else ""


def stem(name: str) -> str:
    """A relative path without its extension. The numbers that end a DICOM name are not one."""
    end = extension(name)
    return name.rpartition(".")[0] if end and not end.isdigit() else name


def folded(name: str) -> str:
    """The same for names that Windows or macOS would take for one."""
    return unicodedata.normalize("NFC", name).casefold()


def some(names: Sequence[str]) -> str:
    """The first few of `names`, for a message."""
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, tf.errors.NotFoundError) as error:
        raise DataError(path, "does not exist. Check the path.") from error
    except OSError as error:
        raise DataError(path, f"can't be read: {error.strerror}.") from error
    except tf.errors.OpError as error:
        raise DataError(path, f"can't be read: {error.message}") from error


def real_paths(paths: list[str]) -> list[str]:
    """With symbolic links and ".." resolved. It asks once for each folder, not for each file."""
    resolved = functools.cache(lambda folder: _real_folder(folder, resolved))
    changed: dict[str, tuple[str, set[str]]] = {}
    for folder in {path.rpartition("/")[0] for path in paths}:
        if os.path.isabs(folder):
            real, links = resolved(folder), set()
            with contextlib.suppress(OSError), os.scandir(real) as scan:
                links = {entry.name for entry in scan if entry.is_symlink()}
            if links or real != folder:
                changed[folder] = real, links

    def real_path(path: str) -> str:
        folder, _, name = path.rpartition("/")
        real, links = changed.get(folder, (folder, ()))
        return slashed(os.path.realpath(path)) if name in links else f"{real}/{name}"

    return [*map(real_path, paths)] if changed else paths


def _real_folder(folder: str, resolved: Callable[[str], str]) -> str:
    parent, _, name = folder.rpartition("/")
    if not parent or name in ("", ".", "..") or os.path.islink(folder):
        return slashed(os.path.realpath(folder))
    return join(resolved(parent), name)


def is_folder(path: str) -> bool:
    with naming(path):
        return bool(tf.io.gfile.isdir(path)) if is_remote(path) else os.path.isdir(path)


def is_file(path: str) -> bool:
    if not is_remote(path):
        return os.path.isfile(path)
    with naming(path):
        return bool(tf.io.gfile.exists(path)) and not is_folder(path)


def require_folder(path: str) -> None:
    if not is_folder(path):
        found = "is a file, not a folder" if is_file(path) else "does not exist"
        raise DataError(path, f"{found}. Check the path.")


def read_bytes(path: str, limit: int = -1) -> bytes:
    """A file's content, or its first `limit` bytes."""
    with naming(path), (tf.io.gfile.GFile if is_remote(path) else open)(path, "rb") as file:
        return bytes(file.read(limit))


def stamp(path: str) -> tuple[int, ...]:
    """What changes when a file does: its size, its modification time and its change time.

    Copying tools restore the modification time, but can't restore the change time. A bucket has
    no change time, and gives a modification time of 0 if it keeps none.
    """
    with naming(path):
        if is_remote(path):
            remote = tf.io.gfile.stat(path)
            return remote.length, remote.mtime_nsec
        local = os.stat(path)
        return local.st_size, local.st_mtime_ns, local.st_ctime_ns


def stamp_text(path: str) -> str:
    try:
        return " ".join(map(str, stamp(path)))
    except (DataError, ValueError):
        return "missing"


def entries(folder: str) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and files, less the litter."""
    folders, files = [], []
    with naming(folder):
        if is_remote(folder):
            for name in tf.io.gfile.listdir(folder):
                # Asking a bucket about each entry takes a round trip, so trust a known extension.
                known = extension(name) in IMAGE_EXTENSIONS or extension(name) in _OTHER_EXTENSIONS
                if name.endswith("/") or (not known and is_folder(join(folder, name))):
                    folders.append(name.rstrip("/"))
                elif known or is_file(join(folder, name)):
                    files.append(name)
        else:
            with os.scandir(folder) as scan:
                for entry in scan:
                    # Pipes and devices would block a read. A broken link stays, to be reported.
                    if entry.is_file(follow_symlinks=False):
                        files.append(entry.name)
                    elif os.path.isdir(entry.path):
                        folders.append(entry.name)
                    elif os.path.isfile(entry.path) or not os.path.exists(entry.path):
                        files.append(entry.name)
    return (
        sorted(name for name in folders if name and not is_litter(name)),
        sorted(name for name in files if not is_litter(name)),
    )


def walk(root: str, skip: Sequence[str | None] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each folder under `root`, as a prefix ("" or "a/b/"), with its files. In no set order.

    Links are followed, but no folder is read twice. The folders in `skip` are left out.
    """
    require_folder(root)
    local = not is_remote(root)
    real_root = slashed(os.path.realpath(root)) if local else root
    skip = [each if is_remote(each) else slashed(os.path.realpath(each)) for each in skip if each]
    seen: set[str] = set()
    repeats = []
    pending = deque([("", real_root)])
    while pending:
        prefix, real = pending.pop()
        if prefix and real in skip:
            continue
        if real in seen or (prefix and real_root.startswith(join(real, ""))):
            repeats.append(prefix)
            continue
        seen.add(real)
        folders, files = entries(join(root, prefix).rstrip("/") or "/")
        yield prefix, files
        for name in folders:
            path = join(real, name)
            if local and os.path.islink(path):
                # Links wait till last, so that a folder is listed under its own name.
                pending.appendleft((f"{prefix}{name}/", slashed(os.path.realpath(path))))
            else:
                pending.append((f"{prefix}{name}/", path))
    if repeats:
        warn(f"{root}: passed over links that loop or repeat a folder: {some(sorted(repeats))}.")


def walk_images(root: str, skip: Sequence[str | None] = ()) -> Iterator[tuple[str, list[str]]]:
    """Like `walk`, with images only. A file whose name doesn't tell is judged by its content."""
    unknown, wanted = [], IMAGE_EXTENSIONS | _extensions_of_plugins()
    for prefix, files in walk(root, skip):
        images = []
        for name in files:
            end = extension(name)
            if end in wanted:
                images.append(name)
            elif end not in _OTHER_EXTENSIONS and name.lower() not in _OTHER_NAMES:
                if _has_image_signature(join(root, prefix + name)):
                    images.append(name)
                else:
                    unknown.append(prefix + name)
        yield prefix, images
    if unknown:
        warn(
            f"{root}: passed over files that are in no known image format: {some(sorted(unknown))}."
        )


def plugin_formats() -> list[str]:
    """The formats that the user has taught Pillow, as with pillow-heif."""
    readers = {
        name: getattr(read, "__module__", "") for name, (read, _) in Image.OPEN.copy().items()
    }
    return [name for name, module in readers.items() if not module.startswith("PIL.")]


def _extensions_of_plugins() -> set[str]:
    formats = plugin_formats()
    return {end.lstrip(".") for end, name in Image.EXTENSION.items() if name in formats}


def list_images(root: str) -> list[str]:
    """The relative paths of all images under `root`, by folder and then by name."""
    return [prefix + name for prefix, names in sorted(walk_images(root)) for name in names]


def _has_image_signature(path: str) -> bool:
    try:
        return SIGNATURE.match(read_bytes(path, _SIGNATURE_BYTES)) is not None
    except DataError:
        return False
