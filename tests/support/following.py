"""A follower that tests drive step by step, in their own process."""

import json

from rnn_adv.monitoring.appender import Appender
from rnn_adv.monitoring.follow import Follower
from rnn_adv.monitoring.pipeline import Pipeline
from rnn_adv.monitoring.signals import Requests
from rnn_adv.monitoring.stages import AlertWriter


class FollowerRun:
    """Follows `names` into `output`, whose suffix is the format, with the default checkpoint."""

    def __init__(self, detector, names, output, **options):
        self.appender = Appender(output)
        self.pipeline = Pipeline.from_detector(detector, AlertWriter(self.appender, output.suffix[1:]), **options)
        checkpoint_path = output.with_name(f"{output.name}.checkpoint")
        try:
            self.follower = Follower(list(map(str, names)), detector.create_loader(), self.pipeline, checkpoint_path)
        except BaseException:
            self.appender.close()
            raise
        self.follower.save_checkpoint()

    def catch_up(self):
        while self.follower.process_chunks(force_scan=True):
            pass
        return self

    def stop(self):
        """Do what SIGTERM does, and return the run's summary."""
        try:
            self.catch_up().follower.run(Requests(stop=True), None)
        finally:
            self.kill()
        return self.pipeline.summary

    def kill(self):
        self.follower.close()
        self.appender.close()


def split_log(text):
    """Return a Zeek log's header, and its records as a list of lines."""
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if line[0] == "#"), [line for line in lines if line[0] != "#"]


def read_json_lines(path):
    return [json.loads(line) for line in (path.read_text() if path.exists() else "").split("\n")[:-1]]
