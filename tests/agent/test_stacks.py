import subprocess
import sys

# A collection starts at each allocation in turn, and lets the other thread leave the frames that are being read.
READING = """
import gc, queue, threading
from devcheck.agent import stacks
orders, answers = queue.SimpleQueue(), queue.SimpleQueue()
def inner():
    answers.put(None), orders.get()
def outer():
    inner()
def elsewhere(a=0, b=0, c=0):
    answers.put(None), orders.get()
def work():
    while True:
        outer(), elsewhere()
def move_on(*_):
    if not has_moved:
        has_moved.append(None), orders.put(None), answers.get()
worker = threading.Thread(target=work, daemon=True)
worker.start(), answers.get()
for allocations in range(1, 30):
    top, has_moved = stacks.of_threads()[worker.ident], []
    gc.collect(0), gc.set_threshold(allocations), gc.callbacks.append(move_on)
    frames = stacks.walk(top)
    gc.callbacks.clear(), gc.set_threshold(700), move_on()
    print(*(frame.f_code.co_name for frame in frames[:3]), gc.isenabled())
    orders.put(None), answers.get()
"""


def test_another_threads_frames_are_read_whole_while_garbage_is_collected():
    done = subprocess.run([sys.executable, "-c", READING], capture_output=True, text=True, timeout=60)
    assert (done.returncode, set(done.stdout.splitlines())) == (0, {"inner outer work True"}), done.stderr
