"""The `vllm.general_plugins` entry point. vLLM runs it in every process, so it only patches."""

import functools
import os
import sys
from typing import Any

from tapreport.hooks.common.custom import read_custom_checkpoints
from tapreport.tap.settings import VARIABLES, read_settings

_MARK = "_tapreport"


def register() -> None:
    if "VLLM_TAP" not in os.environ:
        return
    settings = read_settings(os.environ)  # a bad value stops start-up here, before the model loads
    if interface := sys.modules.get("vllm.platforms.interface"):
        _declare_variables(interface.Platform)
    if settings:
        read_custom_checkpoints(os.environ)
        _attach_to_workers()


def _declare_variables(platform: Any) -> None:
    """vLLM warns about names that are not in its table, but it also hashes that table into the compile key."""
    check = getattr(getattr(platform, "validate_environ", None), "__func__", None)
    if check is None or hasattr(check, _MARK):
        return

    def validate_environ(cls: Any, *args: Any, **kwargs: Any) -> Any:
        from vllm.envs import environment_variables as table

        table.update({name: functools.partial(os.getenv, name) for name in VARIABLES})
        try:
            return check(cls, *args, **kwargs)
        finally:
            for name in VARIABLES:
                del table[name]

    setattr(validate_environ, _MARK, True)
    platform.validate_environ = classmethod(validate_environ)


def _attach_to_workers() -> None:
    """Every executor calls `init_device` on this wrapper, after plugins load, whatever the worker's class."""
    try:
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        init_device = WorkerWrapperBase.init_device
    except (ImportError, AttributeError):
        print("tapreport: this vLLM version is unsupported, and NOTHING WILL BE RECORDED", file=sys.stderr)
        return
    if hasattr(init_device, _MARK):
        return

    @functools.wraps(init_device)
    def init_device_and_attach(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result = init_device(wrapper, *args, **kwargs)
        if settings := read_settings(os.environ):
            from .worker import WorkerTap

            WorkerTap(wrapper.worker, settings)
        return result

    setattr(init_device_and_attach, _MARK, True)
    WorkerWrapperBase.init_device = init_device_and_attach
