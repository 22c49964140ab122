# SmolLM2-360M tries to spell short words backwards, and does not learn to. It runs on a CPU.
#
#     pip install ".[reasoning-gym]"
#     fastgrpo train --config examples/spell_backward.yaml
#
# The task and its scorer are reasoning-gym's. docs/performance.md has the result.
model: HuggingFaceTB/SmolLM2-360M-Instruct
load_in_4bit: false
data: "reasoning-gym:spell_backward:min_word_len=3,max_word_len=5,size=1000"
system_prompt: Answer in one word.
max_steps: 30
max_completion_length: 8
num_generations_eval: 1
output_dir: outputs/spell_backward
overwrite_output_dir: true
