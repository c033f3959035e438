"""What we know of Orbax and TensorStore that they don't promise: their marker files, their errors and their logging."""

from collections.abc import Iterator

from etils import epath

from gptjax.system import scopes

_COMMITTED = "commit_success.txt"  # Orbax writes it last, on a disk and on a bucket alike.
_TEMPORARY = ".orbax-checkpoint-tmp"
_PASSING = (
    "UNAVAILABLE",
    "DEADLINE_EXCEEDED",
    "ABORTED",
    "RESOURCE_EXHAUSTED",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
)


def is_whole(checkpoint: epath.Path) -> bool:
    return (checkpoint / _COMMITTED).exists()


def is_temporary(folder: epath.Path) -> bool:
    return _TEMPORARY in folder.name


def remove(checkpoint: epath.Path) -> None:
    (checkpoint / _COMMITTED).unlink(missing_ok=True)  # First, so that half a checkpoint never looks whole.
    checkpoint.rmtree()


def is_passing(error: BaseException) -> bool:
    """Whether a failure to read says nothing about the checkpoint itself."""
    root = _root(error)
    of_the_system = isinstance(root, MemoryError | OSError) and not isinstance(root, FileNotFoundError)
    return of_the_system or any(word in str(root) for word in _PASSING)


def first_line(error: BaseException) -> str:
    """TensorStore follows its message with pages of bracketed detail."""
    root = _root(error)
    return str(root).split("\n")[0].split(" [source locations")[0].split(" [tensorstore")[0][:400] or repr(root)


def _root(error: BaseException) -> BaseException:
    return _root(error.__cause__) if error.__cause__ else error


@scopes.shared
def quietly() -> Iterator[None]:
    """Orbax logs each failure that we report anyway."""
    with scopes.muted_logger("absl"), scopes.muted_logger("asyncio"):
        yield
