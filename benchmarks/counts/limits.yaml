# The most that `make counts` allows for a token. `make counts COUNTS=--update` writes this file.
gpt-oss-120b on h200: {instructions: 271805, barriers: 1592, loads: 1918}
gpt-oss-120b on mi300x: {instructions: 231977, barriers: 1461, loads: 2496}
laneformer-2b on h200: {instructions: 83131, barriers: 456, loads: 421}
laneformer-2b on mi300x: {instructions: 62781, barriers: 410, loads: 516}
llama-3.2-1b on h100: {instructions: 123594, barriers: 680, loads: 437}
