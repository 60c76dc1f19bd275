# A fleet for `gpulb simulate`, not a config for the daemon:
#   gpulb simulate --workload chat -c config/fleet.yaml
gpus:
  - name: h100              # These become h100-1 to h100-4.
    count: 4                # Speed 1 and 420,000 KV tokens: an 8B model on an H100.
  - name: older
    count: 4
    speed: 0.4
    kv_tokens: 210000

faults:
  - {gpu: h100-1, at: 2m, lasts: 1m}              # It dies, and comes back with an empty cache.
  - {gpu: h100-2, at: 5m, lasts: 2m, speed: 0.3}  # It is throttled.

slo:                        # These are the defaults.
  first_token: 1s
  per_prompt_token: 0.1ms
  rest: 1s
  per_output_token: 100ms
  attainment: 0.9
