"""`kvpool doctor` on the objects of release 0.1.0 that a store may have."""

from vllm_kvpool.cli._contents import OLDER_ADVICE
from vllm_kvpool.cli._store import CommandStore
from vllm_kvpool.cli.doctor.findings import Finding, Findings
from vllm_kvpool.format import keys
from vllm_kvpool.settings import Settings


def check_older(store: CommandStore, settings: Settings) -> Findings:
    """In the engine's namespace. Most engines get no finding."""
    prefix = keys.as_older(keys.namespace_prefix(settings.namespace))
    try:
        has_older = store.call("list", lambda: any(store.backend.entries(prefix)))
    except (NotImplementedError, OSError):  # `kvpool stats` says why, and has more patience
        return
    if has_older and settings.migrate_from:
        detail = "this engine reads the namespace's objects of release 0.1.0, as migrate_from says"
        yield Finding(store.name, "ok", detail)
    elif has_older:
        detail = "the namespace has objects of release 0.1.0, which this engine does not read"
        yield Finding(store.name, "warn", detail, OLDER_ADVICE)
    elif settings.migrate_from:
        detail = "the namespace has no object of release 0.1.0 here, and each miss asks for some"
        yield Finding(store.name, "warn", detail, "Remove migrate_from, once no tier has any.")
