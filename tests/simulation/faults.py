"""A network that fails at random, at rates that the seed picks."""

from collections import Counter
from itertools import accumulate

FAULTS = {
    "crash": 0.004,
    "pause before": 0.02,
    "pause after": 0.01,
    "stop": 0.004,
    "failure": 0.02,
    "lost reply": 0.02,
    "late request": 0.01,
    "repeated request": 0.02,
    "outage": 0.003,
    "clock jump": 0.004,
}
"""Each fault's usual chance at a read. A write is where it matters most, and gets more."""
WRITE_FACTOR = 3
LATENCY_SECONDS = 0.001


class Network:
    """Delivers every request, after a moment."""

    def __init__(self, world):
        self.world = world
        self.thread_seconds = 0

    def thread_delay(self):
        """Return how long a new thread takes to begin."""
        return self.thread_seconds + self.delay()

    def delay(self):
        return LATENCY_SECONDS * self.world.random.random()

    def send(self, request):
        request.process.sleep(self.delay())
        return request.apply()


class FaultyNetwork(Network):
    def __init__(self, world):
        super().__init__(world)
        self.injected = Counter()
        self._random = random = world.random
        level = random.choice((0.1, 0.3, 0.3, 1, 1, 2))
        self.rates = {
            fault: rate * level * random.choice((0, 0.3, 1, 2)) for fault, rate in FAULTS.items()
        }
        self._bounds = list(accumulate(self.rates.values()))

    def thread_delay(self):
        if self._random.random() >= WRITE_FACTOR * self.rates["pause before"]:
            return self.delay()
        self.injected["slow thread"] += 1
        return self._long_while()

    def send(self, request):
        process, is_write = request.process, request.verb in ("put", "claim", "delete")
        process.sleep(self.delay())
        if process.cut_off_until > self.world.scheduler.now:
            raise request.failure("cut off")
        if self._random.random() >= self._bounds[-1] * (WRITE_FACTOR if is_write else 1):
            return request.apply()
        [fault] = self._random.choices(list(FAULTS), cum_weights=self._bounds)
        if not is_write and fault in ("late request", "repeated request"):
            return request.apply()
        self.injected[fault] += 1
        return self._inject(fault, request, is_write)

    def _inject(self, fault, request, is_write):
        process, now, seconds = request.process, self.world.scheduler.now, self._long_while()
        match fault:
            case "crash":
                self._leave_in_doubt(request, is_write, seconds)
                process.kill()
                process.check_alive()
            case "pause before":
                process.sleep(seconds)
                return request.apply(f"after a pause of {seconds:.3f} s")
            case "pause after" | "stop":
                answer = request.apply(f"then a {fault.split()[0]} of {seconds:.3f} s")
                process.stopped_until = now + seconds if fault == "stop" else process.stopped_until
                process.sleep(seconds)
                return answer
            case "lost reply":
                request.apply()
                process.sleep(self._random.choice((0, seconds)))
            case "late request":
                self._apply_later(request, seconds)
            case "repeated request":
                # A client library lost the reply, and sent the request again by itself.
                request.apply("the reply is lost")
                process.sleep(self._random.choice((0, seconds)))
                return request.apply("sent again by the library")
            case "outage":
                self._leave_in_doubt(request, is_write, seconds)
                process.cut_off_until = now + self.world.storage_timeout + seconds / 4
            case "clock jump":
                process.skew_seconds += self._random.choice((-1, 1)) * seconds
                return request.apply(f"the clock jumps to a skew of {process.skew_seconds:.3f} s")
        raise request.failure(fault)

    def _leave_in_doubt(self, request, is_write, seconds):
        fate = self._random.choice(("lost", "applied", "late")) if is_write else "lost"
        if fate == "applied":
            request.apply()
        elif fate == "late":
            self._apply_later(request, seconds)

    def _apply_later(self, request, seconds):
        self.world.scheduler.spawn(lambda: request.apply("arrives late"), seconds)

    def _long_while(self):
        """From the time of a few requests to several transaction timeouts."""
        return 10 ** self._random.uniform(-2.3, 0.3)
