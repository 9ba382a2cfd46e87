# The most that `make counts` allows for a token. `make counts COUNTS=--update` writes this file.
gpt-oss-120b on h200: {instructions: 125224, barriers: 684, loads: 854}
gpt-oss-120b on mi300x: {instructions: 122736, barriers: 685, loads: 1347}
gpt-oss-120b on h200, 4 tokens: {instructions: 348551, barriers: 956, loads: 2186}
gpt-oss-120b on mi300x, 4 tokens: {instructions: 314722, barriers: 976, loads: 2633}
laneformer-2b on h200: {instructions: 36668, barriers: 222, loads: 225}
laneformer-2b on mi300x: {instructions: 34356, barriers: 222, loads: 304}
llama-3.2-1b on h100: {instructions: 61012, barriers: 344, loads: 263}
