"""The script of the base's process, in which `flce` may be an older revision.

It loads this revision's `flce.bench` under another name, so that one meter measures both sides.
"""

import importlib
import sys
import types
from pathlib import Path

ALIAS = "flce_gate_meter"

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    sys.modules[ALIAS] = types.ModuleType(ALIAS)
    sys.modules[ALIAS].__path__ = [str(here.parent)]
    importlib.import_module(f"{ALIAS}.gate.base_server").serve(int(sys.argv[1]))
