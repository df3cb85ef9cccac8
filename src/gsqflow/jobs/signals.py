"""Ctrl-C and SIGTERM end a job within seconds, unless it has work to save.

A signal raises `Stopped`. That can't break into a long call of native code, and cleaning up may
wait for a thread that is stuck. So SIGALRM follows, on which the kernel ends the process.
"""

import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

TYPE_CHECKING = False  # every job's client imports this module, and `typing` is slow to import
if TYPE_CHECKING:
    from psutil import Process

GRACE_SECONDS = 3  # for a job to clean up


def handle_stop_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)


class Stopped(BaseException):
    """The job was asked to stop."""


class StopSignals:
    def __init__(self, on_defer: Callable[[], None] = lambda: None) -> None:
        self.received = False
        self._deferred = False
        self._on_defer = on_defer
        self._others_have_work: Callable[[], bool] = lambda: False

    def install(self) -> None:
        handle_stop_signals(self._handle)
        self._on_defer = _ignore_the_alarm

    def defer(self) -> None:
        """Have later signals only set `received`. The caller must then save its work and stop."""
        if not self._deferred:
            self._deferred = True
            self._on_defer()

    def defer_if(self, others_have_work: Callable[[], bool]) -> None:
        """Ask, as a signal arrives, whether the job's other processes have work to save."""
        self._others_have_work = others_have_work

    def note(self, *_: object) -> None:
        self.received = True

    def _handle(self, *_: object) -> None:
        if self._others_have_work():
            self.defer()
        # Only the first one raises, or a second could break into the clean-up.
        first, self.received = not self.received, True
        if first and not self._deferred:
            signal.alarm(GRACE_SECONDS)
            kill_descendants()
            raise Stopped


def _ignore_the_alarm() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_IGN)


def end_unless_saving(pid: int) -> None:
    """End another process's job, and the programs that it runs, unless it has deferred its stop."""
    import psutil  # late, for every job's client imports this module

    with suppress(psutil.NoSuchProcess):
        job = psutil.Process(pid)
        programs = job.children(recursive=True)
        job.send_signal(signal.SIGALRM)
        if psutil.wait_procs([job], GRACE_SECONDS)[0]:
            _kill(programs)


def kill_descendants() -> None:
    import psutil

    _kill(psutil.Process().children(recursive=True))


def _kill(processes: "Iterable[Process]") -> None:
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            process.kill()
