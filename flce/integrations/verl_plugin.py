"""Importing this patches verl. Name it in `model.external_lib` or VERL_USE_EXTERNAL_MODULES."""

from flce.integrations.verl import patch_verl

patch_verl()
