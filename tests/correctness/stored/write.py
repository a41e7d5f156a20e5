"""Write the pickles. Run it as `python -m stored.write FOLDER` under the old release."""

import functools
import pickle
import sys
from pathlib import Path

from stored.toy import Toy, passing_on

import flce


def wrapped(model):
    model.forward = functools.partial(passing_on, model.forward)
    return model


patch = functools.partial(flce.patch, loss_only=True, chunk_size=4)
for name, value in {
    "patched": patch(Toy()),
    "patched_then_wrapped": wrapped(patch(Toy())),
    "wrapped_then_patched": patch(wrapped(Toy())),
    "loss_module": flce.LinearCrossEntropyLoss(label_smoothing=0.25),
    "distillation_module": flce.LinearJSDLoss(beta=0.25),
}.items():
    Path(sys.argv[1], f"{name}.pickle").write_bytes(pickle.dumps(value))
