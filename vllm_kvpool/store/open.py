"""Opens a rank's store, and stacks its layers for each lookup and job."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_kvpool import backends
from vllm_kvpool.backends.base import Backend, Context
from vllm_kvpool.device.device import Device
from vllm_kvpool.device.sharding import Seat
from vllm_kvpool.format.keys import KeyPrefix, tagged_prefix
from vllm_kvpool.runtime import Deadline
from vllm_kvpool.store.capabilities import Capabilities
from vllm_kvpool.store.guarded.breaker import StoreState
from vllm_kvpool.store.guarded.failures import TierFailures
from vllm_kvpool.store.guarded.store import GuardedStore
from vllm_kvpool.store.recency import RecencyLayer, RecentPrefixes
from vllm_kvpool.store.replicas import ReplicaLayer
from vllm_kvpool.store.resolve.older import MigratingResolver
from vllm_kvpool.store.resolve.resolver import Resolver
from vllm_kvpool.store.retention.erasure import Erasure, Erasures
from vllm_kvpool.store.retention.layer import RetentionLayer
from vllm_kvpool.store.retention.terms import Retention
from vllm_kvpool.store.tiers import FillingLayer, Tiers
from vllm_kvpool.store.trail import TrailLayer, Trails
from vllm_kvpool.store.view import PlainView, Refusal, StoreView
from vllm_kvpool.telemetry.metrics import Recorder


def open_backend(names: Sequence[str], context: Context, device: Device | None = None) -> Backend:
    """One backend, or tiers for several names, with buffers from `device`. Not yet connected."""
    if len(names) == 1:
        return _construct(names[0], context)
    num_shares = len(names) + 1  # so that a call can wait for every tier and still be in time
    per_tier = replace(
        context,
        connect_timeout_s=context.connect_timeout_s / num_shares,
        transfer_timeout_s=context.transfer_timeout_s / num_shares,
    )
    return Tiers(context, [_construct(name, per_tier) for name in names], device)


def _construct(name: str, context: Context) -> Backend:
    return backends.load(name)(context)


class Store(GuardedStore):
    """All that one rank saves to: one backend, or several as tiers."""

    def __init__(
        self, backend: Backend, recorder: Recorder | None = None, seat: Seat | None = None
    ) -> None:
        """A rank with no `seat` runs alone, as in a command."""
        super().__init__(backend, recorder)
        self._seat = seat
        self._joined = backend if isinstance(backend, Tiers) else None
        self.tiers: Sequence[GuardedStore] = [self]
        self.trails = Trails(1)
        if self._joined:
            self.tiers, self.trails = self._joined.stores, self._joined.trails
            for tier in self.tiers:
                tier.failures = TierFailures(tier.backend, recorder)
        self.erasures = Erasures(self.tiers)
        self._recent = RecentPrefixes()

    @property
    def can(self) -> Capabilities:
        if self._joined:
            return Capabilities.of_tiers([tier.can for tier in self.tiers])
        return super().can

    @property
    def has_tier_down(self) -> bool:
        return any(tier.state is StoreState.DOWN for tier in self.tiers)

    def view(self, prefix: KeyPrefix, retention: Retention, deadline: Deadline) -> StoreView:
        """For one job. Raises `Refusal`, as `resolver` does."""
        erasure = self._erasure(retention, deadline)
        view: StoreView = self._resolver(prefix, retention, erasure, deadline)
        if self._joined:
            view = FillingLayer(view, self._joined)
            if self._seat and self.can.is_shared_on_host:
                view = ReplicaLayer(view, self._joined, self._seat, deadline)
            view = TrailLayer(view, self.trails)
        if self.can.needs_touches_in_order:
            view = RecencyLayer(view, self, self._recent)
        if retention.salt_tag or retention.expires_ms or retention.pinned_until_ms:
            view = RetentionLayer(view, self, self.erasures, erasure)
        return view

    def resolver(self, prefix: KeyPrefix, retention: Retention, deadline: Deadline) -> PlainView:
        """For one lookup, to which no other layer adds anything.

        For a salt it asks about erasures, and raises `Refusal` unless every tier answers. One that
        does not may have a mark for the objects in the others.
        """
        return self._resolver(prefix, retention, self._erasure(retention, deadline), deadline)

    def _erasure(self, retention: Retention, deadline: Deadline) -> Erasure:
        erasure = self.erasures.find(retention.salt_tag, deadline)
        if not erasure.is_certain:
            raise Refusal("store" if self.admits("put") else "breaker")
        return erasure

    def _resolver(
        self, prefix: KeyPrefix, retention: Retention, erasure: Erasure, deadline: Deadline
    ) -> PlainView:
        if prefix.older and not erasure.erased_ms:  # release 0.1.0's objects all precede any mark
            return MigratingResolver(self, prefix, retention, deadline)
        usual = tagged_prefix(prefix.usual, erasure.tag)
        if self.can.find_expiring:
            return Resolver(self, usual, deadline, retention.min_life_s)
        return PlainView(self, usual, deadline)
