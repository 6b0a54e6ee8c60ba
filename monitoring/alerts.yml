# Prometheus alert rules for vllm-kvpool. docs/metrics.md says what each one means.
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

      - alert: KVPoolDown
        expr: vllm:kvpool_breaker_state == 3
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store and recomputes every prompt"
          description: The engine's log has the cause, after "kvpool store is down".

      - alert: KVPoolRefusesSaves
        expr: vllm:kvpool_breaker_state == 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can read the store but cannot write to it"
          description: The store is full or read-only. `kvpool doctor` says which.

      - alert: KVPoolTierDown
        expr: vllm:kvpool_breaker_state == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves from the pool with a tier missing"
          description: "`kvpool doctor` checks each tier."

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

      - alert: KVPoolLoadsFail
        expr: increase(vllm:kvpool_failed_loads_total[10m]) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} finds KV in the pool and then fails to load it"
          description: See the failures by cause. "absent" means a pool that is too small.

      - alert: KVPoolDamagedObjects
        expr: increase(vllm:kvpool_checksum_failures_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} read damaged objects and recomputed them"
          description: Check the store's disks, memory and network, and who else writes to it.

      - alert: KVPoolDropsSaves
        expr: rate(vllm:kvpool_dropped_saves_total{cause!="unchecked"}[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops saves ({{ $labels.cause }})"
          description: Later requests will miss. `kvpool bench` measures the store's speed.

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

      - alert: KVPoolBlocksStuck
        expr: |
          min_over_time(vllm:kvpool_held_blocks[10m]) > 0
          and increase(vllm:kvpool_saved_tokens_total[10m]) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds KV blocks for saves that do not end"
          description: With zero_copy a block is held until the store returns. Check the store.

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

      - alert: KVPoolStoppedSharing
        expr: vllm:kvpool_is_sharing == 0 unless vllm:kvpool_breaker_state == 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} shares no KV with other engines"
          description: Its weights have no version, or are unknown. The engine's log says which.
