# Prometheus alert rules for vllm-kvpool. Each `runbook` is a page of the project's repository.
groups:
  - name: kvpool
    rules:
      - alert: KVPoolNeverHits
        expr: |
          sum without (engine) (increase(vllm:kvpool_lookup_tokens_total[1h])) > 100000
          and sum without (engine) (increase(vllm:kvpool_hit_tokens_total[1h])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps asking the pool and never hits"
          description: Run `kvpool doctor`, then `kvpool doctor --compare` on two engines' logs.
          runbook: docs/troubleshooting.md#nothing-hits

      - alert: KVPoolDown
        expr: vllm:kvpool_breaker_state == 3
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store and recomputes every prompt"
          description: The engine's log has the cause, after "kvpool store is down".
          runbook: docs/troubleshooting.md#the-store-is-down

      - alert: KVPoolRefusesSaves
        expr: vllm:kvpool_breaker_state == 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can read the store but cannot write to it"
          description: The store is full or read-only. `kvpool doctor` says which.
          runbook: docs/troubleshooting.md#the-store-refuses-saves

      - alert: KVPoolTierDown
        expr: vllm:kvpool_breaker_state == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves from the pool with a tier missing"
          description: "`kvpool doctor` checks each tier."
          runbook: docs/troubleshooting.md#a-tier-fails

      - alert: KVPoolTierFails
        expr: |
          sum without (operation) (
            increase(vllm:kvpool_tier_failures_total{operation!="touch"}[10m])
          ) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps failing calls to its {{ $labels.tier }} tier"
          description: The engine's log has the cause, after "kvpool tier failed".
          runbook: docs/troubleshooting.md#a-tier-fails

      - alert: KVPoolLoadsFail
        expr: increase(vllm:kvpool_failed_loads_total[10m]) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} finds KV in the pool and then fails to load it"
          description: See the failures by cause. "absent" means a pool that is too small.
          runbook: docs/troubleshooting.md#loads-fail

      - alert: KVPoolDamagedObjects
        expr: increase(vllm:kvpool_checksum_failures_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} read damaged objects and recomputed them"
          description: Check the store's disks, memory and network, and who else writes to it.
          runbook: docs/troubleshooting.md#objects-are-damaged

      - alert: KVPoolDropsSaves
        expr: rate(vllm:kvpool_dropped_saves_total{cause!="unchecked"}[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops saves ({{ $labels.cause }})"
          description: Later requests will miss. `kvpool bench` measures the store's speed.
          runbook: docs/troubleshooting.md#saves-are-dropped

      - alert: KVPoolHandoffsFail
        expr: |
          sum without (result) (
            rate(vllm:kvpool_handoff_wait_seconds_count{result!="complete"}[5m])
          ) / sum without (result) (rate(vllm:kvpool_handoff_wait_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Decoder {{ $labels.instance }} computes over 5% of prompts itself"
          description: Run `kvpool doctor --compare` on a prefiller's log and this decoder's.
          runbook: docs/troubleshooting.md#decoders-compute-prompts-themselves

      - alert: KVPoolBlocksStuck
        expr: |
          min_over_time(vllm:kvpool_held_blocks[10m]) > 0
          and increase(vllm:kvpool_saved_tokens_total[10m]) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds KV blocks for saves that do not end"
          description: With zero_copy a block is held until the store returns. Check the store.
          runbook: docs/troubleshooting.md#saves-hold-blocks-and-never-end

      - alert: KVPoolChurns
        expr: |
          sum without (engine) (increase(vllm:kvpool_evicted_bytes_total[1h]))
            > 10 * sum without (engine) (increase(vllm:kvpool_tier_loaded_bytes_total[1h]))
          and sum without (engine) (increase(vllm:kvpool_evicted_bytes_total[1h]))
            > max without (engine) (vllm:kvpool_capacity_bytes) / 4
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} evicts from its {{ $labels.tier }} tier ten times what it loads"
          description: The tier is too small, or the traffic has no reuse. `kvpool bench --trace` says which.
          runbook: docs/troubleshooting.md#only-recent-prompts-hit

      - alert: KVPoolStoppedSharing
        expr: vllm:kvpool_is_sharing == 0 unless vllm:kvpool_breaker_state == 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} shares no KV with other engines"
          description: Its weights have no version, or are unknown. The engine's log says which.
          runbook: docs/troubleshooting.md#an-engine-has-stopped-sharing
