"""Where the time of the image tower goes, by operator, on a CPU."""

import tempfile
from pathlib import Path

import numpy as np
from torch.profiler import ProfilerActivity, profile

from clipsieve.hardware import fast_arithmetic
from clipsieve.models.encoder import Encoder
from clipsieve.models.locate import locate_model
from clipsieve.settings.inputs import Model
from clipsieve.store.artifacts import Store

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        encoder = Encoder(locate_model(Model(), Store(Path(scratch))))
    pictures = np.random.default_rng(0).integers(256, size=(64, 224, 224, 3), dtype=np.uint8)
    encoder.pictures(pictures[:16])  # lays the weights out
    with fast_arithmetic(), profile(activities=[ProfilerActivity.CPU]) as profiled:
        encoder.pictures(pictures)
    times = {event.key: event.self_cpu_time_total for event in profiled.key_averages()}
    for name in sorted(times, key=times.get, reverse=True)[:8]:
        print(f"{times[name] / sum(times.values()):6.1%} {name}")
