"""Switches on the static tier under `-m static`. Other runs see only the GPU cases."""

import pytest
from static_gate.run import StaticRun

pytest.register_assert_rewrite("static_gate.own_tests")


def pytest_addoption(parser):
    parser.addoption(
        "--renew-static",
        action="store_true",
        help="With -m static: trace and compile every gate case, and replace the stored values.",
    )


def _is_asked_for(config):
    return "static" in config.option.markexpr.replace("not static", "")


def pytest_configure(config):
    renewing = config.getoption("renew_static")
    if renewing and not _is_asked_for(config):
        raise pytest.UsageError("--renew-static needs -m static")
    if renewing and config.getoption("dist", "no") != "no":
        raise pytest.UsageError("--renew-static cannot be combined with xdist")
    if _is_asked_for(config):
        config.pluginmanager.register(StaticRun(renewing), "flce-static-run")


def pytest_collect_file(file_path, parent):
    """The tier's own tests go by another name, since every test_*.py here holds gate cases."""
    is_named = parent.session.isinitpath(file_path)  # then pytest collects it anyway
    if file_path.name == "own_tests.py" and _is_asked_for(parent.config) and not is_named:
        return pytest.Module.from_parent(parent, path=file_path)
    return None
