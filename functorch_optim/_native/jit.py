"""Compiling LLVM's text for this process. Nothing is stored on disk."""

import threading
from collections.abc import Sequence
from typing import Any

from . import platform
from .text import ENTRY, HELPER, Source

_addresses: dict[tuple[Source, platform.Target], int] = {}
_engines: list[Any] = []  # Each owns the memory of its code.
_lock = threading.Lock()


def addresses_of(sources: Sequence[Source]) -> list[int]:
    """Where the entry of each source lies. All that are new are compiled together."""
    target = platform.target()
    assert target is not None
    missing = [source for source in dict.fromkeys(sources) if (source, target) not in _addresses]
    if missing:
        with _lock:
            engine = _engine_for(module_of(missing), target)
            _engines.append(engine)
            for i, source in enumerate(missing):
                _addresses[source, target] = engine.get_function_address(f"{ENTRY[1:]}{i}")
    return [_addresses[source, target] for source in sources]


def module_of(sources: Sequence[Source]) -> Any:
    import llvmlite.binding as llvm

    lines = sorted({line for source in sources for line in source.declarations})
    for i, source in enumerate(sources):
        lines.append(source.text.replace(ENTRY, f"{ENTRY}{i}").replace(HELPER, f"{HELPER}{i}"))
    module = llvm.parse_assembly("\n".join(lines))
    module.triple = llvm.get_process_triple()
    module.verify()
    return module


def machine_for(target: platform.Target) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    family = llvm.Target.from_default_triple()
    return family.create_target_machine(cpu="x86-64", features=target.features, opt=2)


def _engine_for(module: Any, target: platform.Target) -> Any:
    """The text has its vectors already, so LLVM's optimizer would only cost time."""
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(module, machine_for(target))
    engine.finalize_object()
    return engine
