"""Python command lines that start with torch imported already.

A server imports what detectron2 depends on, but neither detectron2 nor d2_tracking, and forks for each
command. The fork runs the command at the interpreter's top level, so it ends as a fresh process would.

`multiprocessing` starts ranks and fork servers as new interpreters. Each fork therefore keeps spares: its
own children, forked before the command has run a line, which take the place of those interpreters.
"""

import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import multiprocessing.util
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

MARK = "TEST_JOB_MARK"
_MODULES = [
    "torch",
    "torchvision",
    "torch._dynamo",
    "torch.utils.tensorboard",
    "cv2",
    "fvcore.nn",
    "omegaconf",
    "pycocotools.coco",
]
_RANK, _FORK_SERVER = "from multiprocessing.spawn ", "from multiprocessing.forkserver "
_spares = []  # (pid, socket)


@functools.cache
def _server():
    """It ends when this process does."""
    ours, theirs = Pipe()
    process = subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import _serve; _serve({theirs.fileno()})"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=os.environ | {MARK: "0" * 32},
        pass_fds=[theirs.fileno()],
        start_new_session=True,
    )
    theirs.close()
    return ours, process


def start(arguments, environment, directory, stdout, stderr):
    """Return the new process's pid, and a function like `Popen.poll`."""
    connection, _ = _server()

    def ask(request):
        connection.send(request)
        return connection.recv()

    pid = ask((arguments, environment, directory, stdout, stderr))
    return pid, lambda: ask(pid)


def preload(*modules):
    """A collection would take a fifth of the time here, and in each fork it would copy the shared pages."""
    gc.disable()
    for name in modules:
        with contextlib.suppress(ModuleNotFoundError):  # Old versions of torch have no `_dynamo`.
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def enter(environment, directory, stdout, stderr):
    """Give a forked process what `Popen` would have."""
    os.setsid()
    os.dup2(os.open(stdout, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(os.open(stderr, os.O_WRONLY | os.O_APPEND), 2)
    _move_to(environment, directory)


def keep_spares(count):
    """Returns in the caller alone."""
    for _ in range(count):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not (pid := os.fork()):
            ours.close()
            _stand_by(theirs)
        theirs.close()
        _spares.append((pid, ours))
    multiprocessing.util.spawnv_passfds = _spawn


def _serve(descriptor):
    preload(*_MODULES)
    with Connection(descriptor) as connection:
        codes = {}
        while True:
            try:
                request = connection.recv()
            except EOFError:
                os._exit(0)
            if isinstance(request, int):
                if request not in codes and (ended := os.waitpid(request, os.WNOHANG))[0]:
                    codes[request] = os.waitstatus_to_exitcode(ended[1])
                connection.send(codes.get(request))
            elif pid := os.fork():
                codes.pop(pid, None)
                connection.send(pid)
            else:
                break
    arguments, environment, *places = request
    _show_mark(environment[MARK].encode())
    enter(environment, *places)
    keep_spares(2)
    _run(arguments)


def _show_mark(mark):
    """Other processes see only the environment that the server started with, so overwrite it in place."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    assert len(mark) == len(os.environ[MARK])
    ctypes.memmove(getenv(MARK.encode()), mark, len(mark))


def _move_to(environment, directory):
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)


def _run(arguments):
    sys.modules["numpy"].random.seed()
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *arguments[2:]], ""
        exec(arguments[1], vars(sys.modules["__main__"]))
    elif arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        script = os.path.abspath(arguments[0])
        sys.argv, sys.path[0] = arguments, os.path.dirname(script)
        runpy.run_path(script, run_name="__main__")


def _spawn(path, command, descriptors, fresh=multiprocessing.util.spawnv_passfds):
    arguments = command[command.index("-c") :]
    if not (_spares and arguments[1].startswith((_RANK, _FORK_SERVER))):
        return fresh(path, command, descriptors)
    pid, channel = _spares.pop()
    descriptors = [int(each) for each in descriptors]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    with channel:
        channel.send(pickle.dumps((arguments, descriptors, mask, dict(os.environ), os.getcwd())))
        socket.send_fds(channel, [b"!"], descriptors)
    return pid


def _stand_by(channel):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with channel:
        if not (message := channel.recv(1 << 20)):
            os._exit(0)
        arguments, numbers, mask, *place = pickle.loads(message)
        if arguments[1].startswith(_RANK):
            keep_spares(1)  # For its fork server, which must hold none of the rank's descriptors.
        received = socket.recv_fds(channel, 1, len(numbers))[1]
    # The command names its descriptors by number. Some of those numbers are in use among the received.
    aside = [fcntl.fcntl(each, fcntl.F_DUPFD, max(*numbers, *received) + 1) for each in received]
    for each in received:
        os.close(each)
    for each, number in zip(aside, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)
    _move_to(*place)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _run(arguments)
    sys.exit()


def _drop_spares():
    """A spare ends once its socket is closed, so no other child may hold that."""
    while _spares:
        _spares.pop()[1].close()


os.register_at_fork(after_in_child=_drop_spares)
