"""Exit on Ctrl-C without a traceback.

Entry points import this module before any slow import, so it uses only the standard library.
"""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED_EXIT_STATUS = 128 + signal.SIGINT
_REDELIVERY_DELAY_SECONDS = 0.01
_interrupted = threading.Event()


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Turn any exception that follows a SIGINT into exit status 130. Blocks may be nested.

    Catching KeyboardInterrupt is not enough: an extension module that is interrupted while it
    loads raises ImportError or RuntimeError instead, and may print the original traceback.
    """
    installs_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if installs_handler:
        signal.signal(signal.SIGINT, _handle_interrupt)
    try:
        yield
    except BaseException:
        if not _interrupted.is_set():
            raise
        # A further SIGINT during interpreter shutdown terminates the process silently.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        sys.exit(INTERRUPTED_EXIT_STATUS)
    finally:
        if installs_handler and not _interrupted.is_set():
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _handle_interrupt(*_: object) -> None:
    _interrupted.set()
    sys.excepthook = lambda *_: None
    sys.unraisablehook = _redeliver_interrupt
    raise KeyboardInterrupt


def _redeliver_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Schedule the interrupt again, since Python discards it in a finalizer or a C callback."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(_REDELIVERY_DELAY_SECONDS, _thread.interrupt_main).start()
