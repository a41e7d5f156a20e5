"""flce inside other libraries. Each adapter calls the public losses."""

import sys

from flce.lazy import capture, patched_call, patched_class

# Patched models that earlier releases pickled name these modules, which have since moved.
sys.modules[f"{__name__}.patch_call"] = patched_call
sys.modules[f"{__name__}.patch_capture"] = capture
sys.modules[f"{__name__}.patch_class"] = sys.modules[f"{__name__}.transformers"] = patched_class
