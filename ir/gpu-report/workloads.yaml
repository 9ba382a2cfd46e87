# The shipped models that `kogc gpu-report` times, with random weights.
dense: llama-3.2-1b  # also traced, and timed with the report's own hardware YAML
others: [laneformer-2b, gpt-oss-20b]
reader: qwen3-8b  # reads a long prompt
