"""The real `pgwlm serve`, and the checks that end every test that used it."""

import re
import signal
import urllib.error
import urllib.request

from pgwlm.cli.sandbox.proxy import DIRECT_HTTP, ProxyProcess
from tests.harness.database import Endpoint
from tests.harness.waiting import PATIENCE, wait_until

_FAULT = re.compile("unhandled exception|Traceback")
_OCCUPANCY = ("pgwlm_queue_running", "pgwlm_queue_waiting")
# A gate holds slots with a lock, for as long as a test needs, and tests share the host's cores.
_STEADY = {"PGWLM_RELIEVE_AFTER": "0", "PGWLM_CPU_PRIORITY": "false"}


class Proxy(ProxyProcess, Endpoint):
    def __init__(self, cluster, upstream, policy, flags, **options):
        Endpoint.__init__(self, cluster)
        sized = "cores" in policy  # else the count would be measured, beside other tests
        env = _STEADY | ({} if sized else {"PGWLM_CORES": "8"}) | (options.pop("env", None) or {})
        ProxyProcess.__init__(self, upstream, policy, flags, env=env, **options)
        self._signalled_to_end = False

    def get(self, path, headers=None, data=None, method=None):
        """The status and the text of an HTTP response."""
        request = urllib.request.Request(self.http_url + path, data, headers or {}, method=method)
        try:
            response = DIRECT_HTTP.open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def wait_ready(self):
        wait_until(lambda: self.get("/readyz")[0] == 200, "/readyz")

    def settled_log(self):
        """With the lines about every answer so far.

        The proxy answers first and logs afterwards, but in one turn of its loop: by the time it
        serves a request over HTTP, it has done both. For that reason metrics need no wait.
        """
        self.get("/healthz")
        return self.log()

    def wait_for_metric(self, name, value, /, **labels):
        wait_until(lambda: self.metric(name, **labels) == value, f"{name}{labels} = {value}")

    def wait_for_sample(self):
        """Until a sample that began after this call has been applied. Something must be running."""
        enough = self.metric("pgwlm_samples_total") + 2
        wait_until(lambda: self.metric("pgwlm_samples_total") >= enough, "a sample")

    def running(self, queue):
        return self.metric("pgwlm_queue_running", queue=queue)

    def waiting(self, queue):
        return self.metric("pgwlm_queue_waiting", queue=queue)

    def signal(self, number):
        self._signalled_to_end |= number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL)
        self.process.send_signal(number)

    def stop(self, timeout=30.0):
        self._signalled_to_end = True
        return super().stop(timeout)

    def reload(self, policy=None):
        """Sends SIGHUP, after replacing the policy if one is given. True if it was accepted."""
        if policy is not None:
            self.config_path.write_text(policy, encoding="utf-8")
        start = len(self.log())
        self.signal(signal.SIGHUP)
        return self.wait_for_log("reload failed|reloaded", start=start)[0] == "reloaded"

    def finish(self):
        """With its clients gone, nothing holds or awaits a slot, and nothing has gone wrong."""
        try:
            if not self._signalled_to_end:
                assert self.process.poll() is None, "pgwlm exited by itself"
                wait_until(self._is_empty, "slots and waiters to return to zero")
                assert self.stop(PATIENCE) == 0, "pgwlm did not exit cleanly on SIGTERM"
            assert not _FAULT.search(self.log()), "pgwlm logged an exception"
        finally:
            print(self.log()[-20_000:])  # pytest shows it if the test failed
            self.close()

    def _is_empty(self):
        gauges = [sample.value for sample in self.samples() if sample.name in _OCCUPANCY]
        return gauges and not any(gauges)
