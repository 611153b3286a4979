"""All that is known of other libraries' exceptions by their text. Tests raise each one for real."""

from __future__ import annotations

import enum
import errno
import queue
import re


class Says(enum.Enum):
    """What an exception's text says, with the pattern that tells it."""

    NEEDS_ITS_PROCESS = (
        r"forked subprocess|CUDA error: initialization error|fork-based multiprocessing|not fork-safe|after (a )?fork"
        r"|MDB_BAD_RSLOT|MDB_READERS_FULL|daemonic processes|can only (test|join) a child process"
    )
    NOT_ABOUT_DATA = (
        r"out of memory|can't allocate|CUDA error|CUDNN|CUBLAS|NCCL|\bgloo\b|on the same device|Torch not compiled with"
        r"|Input type \(torch\.(cuda\.\w+\) and weight type \(torch\.[A-Z]|[A-Z]\w+\) and weight type \(torch\.cuda)"
        r"|no NVIDIA driver|process group has not been initialized|deterministic implementation|require.* grad"
        r"|unsafe to autocast|Could not run 'aten::|not currently implemented for the MPS"
    )
    ABOUT_META_TENSORS = r"(?i)\bmeta\b|incompatible tensor type"
    DEVICE_HAS_FAILED = r"CUDA error"
    NEEDS_GRADIENTS = r"does not require grad|doesn't require grad"
    WRONG_ARITY = r"positional argument|values to unpack|keyword argument|as named arguments"
    NEEDS_NAMED_ARGUMENTS = r"as named arguments"
    CANNOT_UNPACK = r"values to unpack"
    NOT_CALLABLE = r"is not callable"
    NOT_A_TENSOR = r"'(tuple|list)' object|must be Tensor, not (tuple|list)"
    INPUT_TOO_SMALL = r"too small|greater than (actual )?input"
    OUT_OF_SHARED_MEMORY = r"(?i)shared memory|bus error|no space left"
    WORKER_WAS_SIGNALLED = r"is killed by signal: (Terminated|Killed|Interrupt|Hangup|User defined)|exited unexpectedly"

    def fits(self, text: str) -> bool:
        return re.search(self.value, text) is not None


def comes_from_forking(error: BaseException) -> bool:
    """Whether a read in a child may have failed only because it was made there."""
    waited_in_vain = isinstance(error, (queue.Empty, TimeoutError))  # for a thread that stayed in the parent
    protected_memory = isinstance(error, OSError) and error.errno == errno.EFAULT
    from_a_library = not isinstance(error, (LookupError, OSError))  # the text of these is the user's key or path
    return waited_in_vain or protected_memory or (from_a_library and Says.NEEDS_ITS_PROCESS.fits(str(error)))


def is_about_data(error: BaseException) -> bool:
    """Whether a failed model step could be the batch's fault, and not the device's or the job's."""
    from_torch = isinstance(error, (RuntimeError, AssertionError, ValueError))
    return not (comes_from_forking(error) or (from_torch and Says.NOT_ABOUT_DATA.fits(str(error))))
