# SmolLM2-360M adds and subtracts numbers of up to two digits. It runs on a CPU.
#
#     pip install ".[reasoning-gym]"
#     fastgrpo train --config examples/chain_sum.yaml
#
# The task and its scorer are reasoning-gym's. docs/performance.md has the result.
model: HuggingFaceTB/SmolLM2-360M-Instruct
load_in_4bit: false
data: "reasoning-gym:chain_sum:max_terms=2,max_digits=2"
system_prompt: You are a calculator. Output only a number.
max_steps: 30
max_completion_length: 8
num_generations_eval: 1
output_dir: outputs/chain_sum
overwrite_output_dir: true
