# Read by `promtool test rules`. Each alert fires for the sick engine and for no other.
rule_files: [../../../monitoring/alerts.yml]
tests:
  - name: a busy engine that never hits, but not an idle one or one with a single hit
    interval: 1m
    input_series:
      - {series: 'vllm:kvpool_lookup_tokens_total{instance="sick",engine="0"}', values: 0+5000x90}
      - {series: 'vllm:kvpool_hit_tokens_total{instance="sick",engine="0"}', values: 0x90}
      - {series: 'vllm:kvpool_lookup_tokens_total{instance="idle",engine="0"}', values: 0+10x90}
      - {series: 'vllm:kvpool_hit_tokens_total{instance="idle",engine="0"}', values: 0x90}
      - {series: 'vllm:kvpool_lookup_tokens_total{instance="well",engine="0"}', values: 0+5000x90}
      - {series: 'vllm:kvpool_hit_tokens_total{instance="well",engine="0"}', values: 0x50 128x40}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples: []
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples: [{labels: '{alertname="KVPoolNeverHits",instance="sick"}', value: 1}]

  - name: an outage, but not a blip
    interval: 1m
    input_series:
      - {series: 'vllm:kvpool_breaker_state{instance="down"}', values: 3x15}
      - {series: 'vllm:kvpool_breaker_state{instance="full"}', values: 2x15}
      - {series: 'vllm:kvpool_breaker_state{instance="tier"}', values: 1x15}
      - {series: 'vllm:kvpool_breaker_state{instance="blip"}', values: 0x14 3}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KVPoolDown",instance="down"}', value: 1}
          - {labels: '{alertname="KVPoolRefusesSaves",instance="full"}', value: 1}
          - {labels: '{alertname="KVPoolTierDown",instance="tier"}', value: 1}

  - name: a tier that fails some calls while its breaker is closed, but not a rare one, nor touches
    interval: 1m
    input_series:
      - {series: 'vllm:kvpool_breaker_state{instance="sick"}', values: 0x30}
      - {series: 'vllm:kvpool_tier_failures_total{instance="sick",tier="s3",operation="put"}', values: 0+2x30}
      - {series: 'vllm:kvpool_tier_failures_total{instance="sick",tier="memory",operation="put"}', values: 0x30}
      - {series: 'vllm:kvpool_tier_failures_total{instance="well",tier="s3",operation="put"}', values: 0x22 3x8}
      - {series: 'vllm:kvpool_tier_failures_total{instance="well",tier="s3",operation="touch"}', values: 0+9x30}
    promql_expr_test:
      - expr: count by (alertname, instance, tier) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="KVPoolTierFails",instance="sick",tier="s3"}', value: 1}]

  - name: steady failures, but not a rare one; damage even once
    interval: 1m
    input_series:
      - {series: 'vllm:kvpool_failed_loads_total{instance="sick"}', values: 0+5x30}
      - {series: 'vllm:kvpool_failed_loads_total{instance="well"}', values: 0x22 1x8}
      - {series: 'vllm:kvpool_dropped_saves_total{instance="sick",cause="full"}', values: 0+60x30}
      - {series: 'vllm:kvpool_dropped_saves_total{instance="well",cause="full"}', values: 0+1x30}
      - {series: 'vllm:kvpool_checksum_failures_total{instance="sick"}', values: 0x20 1x10}
      - {series: 'vllm:kvpool_checksum_failures_total{instance="well"}', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KVPoolLoadsFail",instance="sick"}', value: 1}
          - {labels: '{alertname="KVPoolDropsSaves",instance="sick"}', value: 1}
          - {labels: '{alertname="KVPoolDamagedObjects",instance="sick"}', value: 1}

  - name: a tenth of hand-offs failing, but not a hundredth, nor an engine that has none
    interval: 1m
    input_series:
      - {series: 'vllm:kvpool_handoff_wait_seconds_count{instance="sick",result="complete"}', values: 0+90x20}
      - {series: 'vllm:kvpool_handoff_wait_seconds_count{instance="sick",result="timeout"}', values: 0+10x20}
      - {series: 'vllm:kvpool_handoff_wait_seconds_count{instance="well",result="complete"}', values: 0+99x20}
      - {series: 'vllm:kvpool_handoff_wait_seconds_count{instance="well",result="timeout"}', values: 0+1x20}
      - {series: 'vllm:kvpool_handoff_wait_seconds_count{instance="none",result="complete"}', values: 0x20}
      - {series: 'vllm:kvpool_handoff_wait_seconds_count{instance="none",result="timeout"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="KVPoolHandoffsFail",instance="sick"}', value: 1}]

  - name: blocks held with no save ending, but not those of a busy or an idle engine
    interval: 1m
    input_series:
      - {series: 'vllm:kvpool_held_blocks{instance="sick"}', values: 8x25}
      - {series: 'vllm:kvpool_saved_tokens_total{instance="sick"}', values: 512x25}
      - {series: 'vllm:kvpool_held_blocks{instance="busy"}', values: 8x25}
      - {series: 'vllm:kvpool_saved_tokens_total{instance="busy"}', values: 0+512x25}
      - {series: 'vllm:kvpool_held_blocks{instance="idle"}', values: 0x25}
      - {series: 'vllm:kvpool_saved_tokens_total{instance="idle"}', values: 512x25}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="KVPoolBlocksStuck",instance="sick"}', value: 1}]

  - name: a tier that evicts what nobody loads, but not one that is of use, nor one that is only full
    interval: 1m
    input_series:
      - {series: 'vllm:kvpool_evicted_bytes_total{instance="sick",tier="file"}', values: 0+100x80}
      - {series: 'vllm:kvpool_tier_loaded_bytes_total{instance="sick",tier="file"}', values: 0+5x80}
      - {series: 'vllm:kvpool_capacity_bytes{instance="sick",tier="file"}', values: 1000x80}
      - {series: 'vllm:kvpool_evicted_bytes_total{instance="useful",tier="file"}', values: 0+100x80}
      - {series: 'vllm:kvpool_tier_loaded_bytes_total{instance="useful",tier="file"}', values: 0+50x80}
      - {series: 'vllm:kvpool_capacity_bytes{instance="useful",tier="file"}', values: 1000x80}
      - {series: 'vllm:kvpool_evicted_bytes_total{instance="full",tier="file"}', values: 0+1x80}
      - {series: 'vllm:kvpool_tier_loaded_bytes_total{instance="full",tier="file"}', values: 0x80}
      - {series: 'vllm:kvpool_capacity_bytes{instance="full",tier="file"}', values: 1000x80}
    promql_expr_test:
      - expr: count by (alertname, instance, tier) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples: [{labels: '{alertname="KVPoolChurns",instance="sick",tier="file"}', value: 1}]

  - name: an engine that has stopped sharing, but not for a check of its weights, nor twice for an outage
    interval: 1m
    input_series:
      - {series: 'vllm:kvpool_is_sharing{instance="sick"}', values: 1x5 0x15}
      - {series: 'vllm:kvpool_breaker_state{instance="sick"}', values: 0x20}
      - {series: 'vllm:kvpool_is_sharing{instance="check"}', values: 1x17 0x3}
      - {series: 'vllm:kvpool_breaker_state{instance="check"}', values: 0x20}
      - {series: 'vllm:kvpool_is_sharing{instance="down"}', values: 0x20}
      - {series: 'vllm:kvpool_breaker_state{instance="down"}', values: 3x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVPoolStoppedSharing",instance="sick"}', value: 1}
          - {labels: '{alertname="KVPoolDown",instance="down"}', value: 1}
