# The most that `make counts` allows for a token. `make counts COUNTS=--update` writes this file.
gpt-oss-120b on h200: {instructions: 125349, barriers: 684, loads: 926}
gpt-oss-120b on mi300x: {instructions: 123346, barriers: 685, loads: 1384}
gpt-oss-120b on h200, 4 tokens: {instructions: 348965, barriers: 956, loads: 2294}
gpt-oss-120b on mi300x, 4 tokens: {instructions: 315872, barriers: 976, loads: 2759}
laneformer-2b on h200: {instructions: 36875, barriers: 222, loads: 214}
laneformer-2b on mi300x: {instructions: 34697, barriers: 222, loads: 303}
llama-3.2-1b on h100: {instructions: 61124, barriers: 344, loads: 263}
