"""Puts faults into real runs from outside, through Python's audit events.

TEST_FAULT holds {"action": ..., "path": REGEX, "after": N, "file": PATH}. The action is taken
when a path that matches is renamed, other than the first N times in that process.
"""

import ctypes
import errno
import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FAULT = json.loads(os.environ["TEST_FAULT"])
matches = 0


def pause():
    """Wait for as long as the file exists, unless that has happened already."""
    marker, spent = Path(FAULT["file"]), Path(FAULT["file"] + ".spent")
    if not spent.exists():
        spent.touch()
        marker.write_text(str(os.getpid()))
        while marker.exists():
            time.sleep(0.02)


def hang(where):
    """Start a program that ignores signals and has a child, and never come back."""
    script = 'trap "" INT TERM HUP; sleep 1000 & echo; wait'
    program = subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE)
    program.stdout.readline()
    say_so = f"printf {os.getpid()} > $0"
    if where == "native code":  # which holds the interpreter's lock, and goes on after a signal
        library, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
        library.pthread_mutex_lock(mutex)
        subprocess.Popen(["sh", "-c", f"sleep 0.2; {say_so}", FAULT["file"]])
        library.pthread_mutex_lock(mutex)
    with ThreadPoolExecutor() as pool:
        if where == "a thread":
            pool.submit(threading.Event().wait)
        subprocess.run(["sh", "-c", say_so, FAULT["file"]])
        program.wait()


def act(source, target):
    if "hang_in" in FAULT:
        hang(FAULT["hang_in"])
    elif FAULT["action"] == "pause":
        pause()
    elif FAULT["action"] == "disk_full":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    elif FAULT["action"] == "count_siblings":
        with Path(FAULT["file"]).open("a") as file:
            print(len({*Path(target).parent.iterdir(), Path(target)}), file=file)


def audit(event, arguments):
    global matches
    if event == "os.rename" and re.search(FAULT["path"], f"{arguments[0]} -> {arguments[1]}"):
        matches += 1
        if matches > FAULT.get("after", 0):
            act(*arguments[:2])


sys.addaudithook(audit)
