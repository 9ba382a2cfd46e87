# The most that `make counts` allows for a token. `make counts COUNTS=--update` writes this file.
gpt-oss-120b on h200: {instructions: 152735, barriers: 684, loads: 962}
gpt-oss-120b on mi300x: {instructions: 143061, barriers: 685, loads: 1312}
gpt-oss-120b on h200, 4 tokens: {instructions: 463085, barriers: 1547, loads: 2975}
gpt-oss-120b on mi300x, 4 tokens: {instructions: 428799, barriers: 1729, loads: 3707}
laneformer-2b on h200: {instructions: 39306, barriers: 222, loads: 216}
laneformer-2b on mi300x: {instructions: 37945, barriers: 222, loads: 293}
llama-3.2-1b on h100: {instructions: 63166, barriers: 344, loads: 264}
