# A quarter of Llama-3.2-1B's layers and of its head: the same phases in the same proportion, and quicker to load.
kogc: 1
extends: llama-3.2-1b
params: {layers: 4, vocab: 32064}
