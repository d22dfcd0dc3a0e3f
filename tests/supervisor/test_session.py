import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from support import forking_script, marked_lines

from devcheck.supervisor.policy import Limits
from devcheck.supervisor.session import Session


def test_a_session_on_a_thread_stops_a_hang_and_leaves_its_hosts_children_and_signals_alone(tmp_path):
    def signals():
        return [signal.getsignal(each) for each in signal.Signals], signal.pthread_sigmask(signal.SIG_BLOCK, [])

    def supervise():
        session = Session(tmp_path, Limits(timeout_s=100))
        session.start([sys.executable, forking_script("dist.recv(torch.ones(1), 1 - rank)  # <-")])
        return session.wait()

    before, ended = signals(), subprocess.Popen(["sh", "-c", "exit 7"])
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as running, ThreadPoolExecutor() as pool:
        outcome = pool.submit(supervise).result()
        assert running.poll() is None
    assert (ended.wait(), signals()) == (7, before)
    (finding,) = outcome.findings
    assert (finding.code, [finding.sites[0].line]) == ("deadlock", marked_lines("train.py"))
    assert "ended the stuck job's ranks" in outcome.notices[0]
