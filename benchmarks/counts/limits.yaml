# The most that `make counts` allows for a token. `make counts COUNTS=--update` writes this file.
gpt-oss-120b on h200: {instructions: 153789, barriers: 684, loads: 964}
gpt-oss-120b on mi300x: {instructions: 143698, barriers: 685, loads: 1328}
gpt-oss-120b on h200, 4 tokens: {}
gpt-oss-120b on mi300x, 4 tokens: {}
laneformer-2b on h200: {instructions: 39277, barriers: 222, loads: 217}
laneformer-2b on mi300x: {instructions: 38446, barriers: 222, loads: 305}
llama-3.2-1b on h100: {instructions: 62986, barriers: 344, loads: 267}
