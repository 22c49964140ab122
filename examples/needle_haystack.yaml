# SmolLM2-360M finds who said what among a few statements. It runs on a CPU.
#
#     pip install ".[reasoning-gym]"
#     fastgrpo train --config examples/needle_haystack.yaml
#
# The task and its scorer are reasoning-gym's. docs/performance.md has the result.
model: HuggingFaceTB/SmolLM2-360M-Instruct
load_in_4bit: false
data: "reasoning-gym:needle_haystack:min_num_statements=2,max_num_statements=3"
system_prompt: Answer in one word.
max_steps: 30
max_completion_length: 8
num_generations_eval: 1
output_dir: outputs/needle_haystack
overwrite_output_dir: true
