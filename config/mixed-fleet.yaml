# Unlike GPUs serving a chat model, and a Whisper server beside them.
listen: 0.0.0.0:8400

backends:
  - url: http://gpu-1:8000
    name: h100
    weight: 2.5 # Optional: token_aware starts from it, then learns the real speed.
    api_key: ${ENGINE_KEY:-none}
    cost_per_hour: 2.10
  - url: http://gpu-2:8000
    name: l40s
    labels: {spot: "true"}
  - url: http://gpu-3:9000
    name: whisper
    pool: speech
    max_concurrency: 4

pools:
  default:
    aliases: {gpt-4o: meta-llama/Llama-3.1-8B-Instruct}
  speech:
    policy: least_connections
    routes: [/transcribe]

queue: {max_wait: 30s}
access_log: stdout
